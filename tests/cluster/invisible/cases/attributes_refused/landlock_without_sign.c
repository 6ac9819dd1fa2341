/* Root makes its sandbox and then gives up its capabilities, so only the freeze has a reason to examine it. */
#include "attributes_refused/sandbox.h"

#include <linux/capability.h>
#include <sys/stat.h>

int main(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct none[2] = { 0 };

	sandbox(1 << 7, 0);
	EXPECT(!syscall(SYS_capset, &header, none));
	disturbed();
	EXPECT(mkdir("folder", 0700) && errno == EACCES);
}
