/* It has an LDT, which shows only from inside. */
#include "case.h"

#include <asm/ldt.h>

int main(void)
{
	struct user_desc segment = { .limit = 4095, .seg_32bit = 1, .useable = 1 };
	uint64_t entry = 0;

	EXPECT(!syscall(SYS_modify_ldt, 1, &segment, sizeof(segment)));
	disturbed();
	EXPECT(syscall(SYS_modify_ldt, 0, &entry, sizeof(entry)) == sizeof(entry) && entry);
}
