/* It has data in AMX's registers. */
#include "case.h"

int main(void)
{
	static unsigned char shape[64] = { [0] = 1, [16] = 64, [48] = 1 }, row[64] = "in a tile", copy[64];

	EXPECT(!syscall(SYS_arch_prctl, 0x1023, 18));
	__asm__ volatile("ldtilecfg %0; tileloadd (%1,%2), %%tmm0" : : "m"(shape), "r"(row), "r"(64L) : "memory");
	disturbed();
	__asm__ volatile("tilestored %%tmm0, (%0,%1)" : : "r"(copy), "r"(64L) : "memory");
	EXPECT(!memcmp(row, copy, sizeof(row)));
}
