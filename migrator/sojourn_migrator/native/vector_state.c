/*
 * Finds out whether a stopped arm64 thread has vector state that CRIU would lose. It only reads the thread's registers.
 *
 * CRIU saves the 128-bit FPSIMD registers alone. The system calls that it makes in a thread also discard the thread's
 * SVE state and end its streaming mode, so a dump damages the original too. See the kernel's
 * Documentation/arch/arm64/sve.rst and sme.rst.
 */
#define _GNU_SOURCE
#include "tracer.h"

#ifdef __aarch64__
#include <errno.h>
#include <linux/prctl.h>
#include <linux/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* The register sets. The headers of older systems lack some of them. */
enum { TLS = 0x401, SVE = 0x405, STREAMING_SVE = 0x40b, ZA = 0x40c, FPMR = 0x40e };
enum { GET_SME_LENGTH = 64, FPSIMD_BYTES = 16, Z_REGISTERS = 32 };

/* The SVE, streaming SVE and ZA sets all begin with the same header. The longest vectors take 9 KiB of SVE state. */
static union {
	struct user_sve_header header;
	uint64_t words[2];
	unsigned char bytes[16 << 10];
} set;

/* Read the beginning of a register set, which reads as zeros if the processor or the kernel lacks it. */
static int read_set(pid_t thread, long kind, size_t size)
{
	struct iovec vector = { &set, size };

	set.words[0] = set.words[1] = 0;
	return syscall(SYS_ptrace, PTRACE_GETREGSET, thread, kind, &vector) && errno != EINVAL;
}

static int has_bits(size_t from, size_t to)
{
	while (from < to && !set.bytes[from])
		from++;
	return from < to;
}

/*
 * Return whether the SVE set has a bit outside the FPSIMD registers. Without one, nothing is lost, because the kernel
 * fills the rest with zeros at a thread's next SVE instruction. A thread in a system call has only the FPSIMD part.
 */
static int has_sve_bits(void)
{
	size_t quadwords = set.header.vl / FPSIMD_BYTES;

	if ((set.header.flags & SVE_PT_REGS_MASK) != SVE_PT_REGS_SVE)
		return 0;
	if (set.header.size > sizeof(set))
		return 1;
	for (int number = 0; number < Z_REGISTERS; number++)
		if (has_bits(SVE_PT_SVE_ZREG_OFFSET(quadwords, number) + FPSIMD_BYTES, SVE_PT_SVE_ZREG_OFFSET(quadwords, number + 1)))
			return 1;
	return has_bits(SVE_PT_SVE_PREGS_OFFSET(quadwords), SVE_PT_SVE_FFR_OFFSET(quadwords) + SVE_PT_SVE_FFR_SIZE(quadwords));
}

/* Return whether the set's vector length is not the one that this program got from exec, as a restored thread does. */
static int has_own_length(int query)
{
	long usual = syscall(SYS_prctl, query, 0, 0, 0, 0) & PR_SVE_VL_LEN_MASK;

	return set.header.vl && (set.header.vl != usual || set.header.flags & SVE_PT_VL_INHERIT);
}

int read_vector_state(pid_t thread, struct vector_state *state)
{
	if (read_set(thread, SVE, sizeof(set)))
		return -1;
	*state = (struct vector_state){ set.header.vl, 0, has_own_length(PR_SVE_GET_VL), has_sve_bits() };
	if (read_set(thread, STREAMING_SVE, sizeof(set.header)))
		return -1;
	state->sme_bytes = set.header.vl;
	state->has_own_length |= has_own_length(GET_SME_LENGTH);
	state->is_live |= (set.header.flags & SVE_PT_REGS_MASK) == SVE_PT_REGS_SVE;
	if (read_set(thread, ZA, sizeof(set.header)))
		return -1;
	state->is_live |= set.header.size > sizeof(set.header);
	if (read_set(thread, TLS, sizeof(set.words))) /* The second word is TPIDR2, which says where to save ZA. */
		return -1;
	state->is_live |= set.words[1] != 0;
	if (read_set(thread, FPMR, sizeof(set.words[0]))) /* FPMR selects the formats of 8-bit floating point. */
		return -1;
	state->is_live |= set.words[0] != 0;
	return 0;
}
#endif
