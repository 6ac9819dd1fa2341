#include "case.h"

#include <sys/prctl.h>

/* Puts the calling thread into a Landlock sandbox that bars these kinds of access to files and to the network. */
static void sandbox(uint64_t files, uint64_t network)
{
	uint64_t handled[] = { files, network };
	int ruleset = syscall(444, handled, sizeof(handled), 0);

	EXPECT(ruleset >= 0 && !syscall(446, ruleset, 0) && !close(ruleset));
}
