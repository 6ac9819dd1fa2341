/* Areas of memory keep their flags, protection keys, names, guard pages and policies. */
#include "case.h"

#include <sys/prctl.h>

enum { SIZE = 4 * 4096, LARGE = 4 << 20, KINDS = 9, MSEAL = 462, GUARD_INSTALL = 102 };

static char *areas[KINDS];

static void describe(char *area, char *text)
{
	FILE *smaps = fopen("/proc/self/smaps", "r");
	unsigned long start, end, nodes[16] = { 0 };
	int inside = 0, mode = 0, ends[2];
	char line[512], *flag;

	*text = 0;
	while (fgets(line, sizeof(line), smaps)) {
		if (sscanf(line, "%lx-%lx ", &start, &end) == 2)
			inside = start == (unsigned long)area;
		/* Whether it is accounted for, and how writes are tracked, is not the program's choice. */
		for (const char **other = (const char *[]){ " ac", " uw", " um", " sd", NULL }; *other; other++)
			if ((flag = strstr(line, *other)))
				memmove(flag, flag + 3, strlen(flag + 2));
		if (inside && (strchr(line, '-') || !strncmp(line, "VmFlags", 7) || !strncmp(line, "ProtectionKey", 13)))
			strcat(text, line);
	}
	fclose(smaps);
	syscall(SYS_get_mempolicy, &mode, nodes, 1024, area, 2);
	EXPECT(*text && !pipe(ends));
	sprintf(text + strlen(text), "policy %d %lx, readable %zd\n", mode, nodes[0], write(ends[1], area + 4096, 1));
}

int main(void)
{
	static char before[KINDS][1024], after[1024];
	int keys[3], rights[3];
	long node = 1;

	for (int kind = 0; kind < KINDS; kind++) {
		size_t size = kind ? SIZE : LARGE; /* which is enough for the first to be loaded after the resume */

		areas[kind] = (char *)mmap(NULL, size + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + 4096;
		EXPECT(!mprotect(areas[kind], size, PROT_READ | PROT_WRITE));
		memset(areas[kind], 'a' + kind, size);
	}
	EXPECT(!madvise(areas[1], SIZE, MADV_WIPEONFORK) && !madvise(areas[2], SIZE, MADV_DONTFORK));
	EXPECT(!madvise(areas[2], SIZE, MADV_DONTDUMP) && !madvise(areas[2], SIZE, MADV_RANDOM));
	/* A kernel or a processor may lack the rest. */
	for (int index = 0; index < 3; index++)
		keys[index] = pkey_alloc(0, 0);
	pkey_free(keys[0]);
	pkey_mprotect(areas[3], SIZE, PROT_READ | PROT_WRITE, keys[1]);
	pkey_mprotect(areas[4], SIZE, PROT_READ | PROT_WRITE, keys[2]);
	if (keys[2] > 0)
		EXPECT(!pkey_set(keys[1], PKEY_DISABLE_ACCESS) && !pkey_set(keys[2], PKEY_DISABLE_WRITE));
	syscall(MSEAL, areas[0], LARGE, 0);
	EXPECT(!mprotect(areas[5], SIZE, PROT_READ));
	syscall(MSEAL, areas[5], SIZE, 0);
	madvise(areas[6] + 4096, 4096, GUARD_INSTALL);
	prctl(0x53564d41, 0, areas[7], SIZE, "a name");
	syscall(SYS_mbind, areas[8], SIZE, 2, &node, 64, 0);

	for (int kind = 0; kind < KINDS; kind++)
		describe(areas[kind], before[kind]);
	for (int index = 0; index < 3 && keys[2] > 0; index++)
		rights[index] = pkey_get(keys[index]);
	disturbed();
	for (int kind = 0; kind < KINDS; kind++) {
		describe(areas[kind], after);
		EXPECT(!strcmp(before[kind], after), "%s%s", before[kind], after);
	}
	if (keys[2] > 0) {
		for (int index = 0; index < 3; index++)
			EXPECT(pkey_get(keys[index]) == rights[index]);
		EXPECT(pkey_alloc(0, 0) == keys[0] && pkey_alloc(0, 0) == keys[2] + 1 && !pkey_set(keys[1], 0));
	}
	for (int kind = 0; kind < KINDS; kind++)
		EXPECT(areas[kind][0] == 'a' + kind && areas[kind][SIZE - 1] == 'a' + kind, "area %d\n", kind);
}
