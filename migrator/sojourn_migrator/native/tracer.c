/*
 * Makes system calls inside threads that this process has stopped with ptrace. The threads run none of their own
 * instructions meanwhile. It is a part of the library that is preloaded into CRIU, and of the program in seize.c.
 *
 * A message is a series of requests, each followed by its data, and the answer is the same message with the results
 * filled in. tracing.py has the other end. Each request leaves its thread as it found it, so the sender may die at any time.
 */
#define _GNU_SOURCE
#include "tracer.h"

#include <errno.h>
#include <linux/ptrace.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

enum kind {
	GET, /* copies the registers into the data */
	SET, /* sets the registers from the data */
	CALL, /* makes a call, and waits for its end */
	REENTER, /* makes a call that is interrupted at once, and leaves its result to the thread as that of its own call */
	ENTER, /* makes a call, and lets the thread sleep in it */
	LEAVE, /* interrupts the call of ENTER, and leaves its result to the thread */
	DISPATCHES, /* says whether the thread has its system calls turned into signals */
	GET_EXTENDED, /* gives the mask of the extended registers that are in use in the upper half, and PKRU in the lower */
	SET_PKRU, /* sets the rights to protection keys from the number */
	STOPPED_BY, /* gives the signal that has stopped the thread's process, or 0 */
	STOP, /* stops the process with the signal in the number. With 0, the thread joins a stop that another has begun. */
};

struct request {
	int64_t kind, thread;
	int64_t instruction; /* the address of a `syscall` instruction */
	int64_t number, arguments[6];
	int64_t pointers; /* a bit for each argument that is an offset into the data */
	int64_t size; /* of the data, which is padded to a multiple of 8 bytes */
	int64_t error; /* why the request could not be carried out */
	int64_t result;
};

#ifdef __x86_64__
#include <cpuid.h>
#include <elf.h>

enum { GET_RSEQ = 0x420f, GET_DISPATCH = 0x4211 };

struct thread {
	struct user_regs_struct registers;
	uint64_t mask;
	pid_t id;
	int stopped_by; /* a SIGSTOP, which no mask keeps back, and which must not be lost */
};

static struct thread *entered;
static size_t entered_count;

static long trace(int request, pid_t thread, long address, void *data)
{
	return syscall(SYS_ptrace, request, thread, address, data);
}

static int copy(pid_t thread, void *ours, uint64_t theirs, size_t size, int out)
{
	struct iovec here = { ours, size }, there = { (void *)theirs, size };

	errno = EFAULT;
	return (out ? process_vm_writev : process_vm_readv)(thread, &here, 1, &there, 1, 0) == (ssize_t)size ? 0 : -1;
}

/* Waits for a stop at a system call, or else for one by PTRACE_INTERRUPT, and passes over other stops. */
static int await_stop(struct thread *thread, int at_call)
{
	for (int status;;) {
		if (waitpid(thread->id, &status, __WALL) < 0)
			return -1;
		errno = ESRCH;
		if (!WIFSTOPPED(status))
			return -1;
		int interrupted = status >> 16 == PTRACE_EVENT_STOP, number = WSTOPSIG(status);

		if (at_call ? number == (SIGTRAP | 0x80) : interrupted)
			return 0;
		if (!interrupted && number == SIGSTOP)
			thread->stopped_by = number;
		errno = EFAULT;
		if (at_call && !interrupted && number != SIGSTOP) /* the instruction itself has failed */
			return -1;
		if (!at_call) /* any stop takes the place of the interruption */
			trace(PTRACE_INTERRUPT, thread->id, 0, NULL);
		if (trace(at_call ? PTRACE_SYSCALL : PTRACE_CONT, thread->id, 0, NULL))
			return -1;
	}
}

/* Only from this kind of stop does the kernel restart a call that the thread was making. */
static int interrupt(struct thread *thread)
{
	trace(PTRACE_INTERRUPT, thread->id, 0, NULL);
	trace(PTRACE_CONT, thread->id, 0, NULL); /* fails if the thread is not stopped, and is not needed then */
	return await_stop(thread, 0);
}

/* The kernel aborts a restartable sequence after any stop, but would forget to once the thread has been elsewhere. */
static void abort_sequence(struct thread *thread)
{
	uint64_t configuration[3], address;
	struct {
		uint64_t version_and_flags, start, length, abort;
	} sequence;

	if ((int64_t)thread->registers.orig_rax < 0 && trace(GET_RSEQ, thread->id, sizeof(configuration), configuration) > 0 &&
	    configuration[0] && !copy(thread->id, &address, configuration[0] + 8, sizeof(address), 0) && address &&
	    !copy(thread->id, &sequence, address, sizeof(sequence), 0) && thread->registers.rip - sequence.start < sequence.length)
		thread->registers.rip = sequence.abort;
}

static int save(struct thread *thread)
{
	if (trace(PTRACE_GETREGS, thread->id, 0, &thread->registers) || trace(PTRACE_GETSIGMASK, thread->id, 8, &thread->mask))
		return -1;
	abort_sequence(thread);
	return 0;
}

/* Takes the thread as far as the entry of the call, with every signal blocked. */
static int begin(struct thread *thread, uint64_t instruction, int64_t number, const int64_t *arguments)
{
	struct user_regs_struct registers = thread->registers;
	uint64_t everything = -1;

	registers.rip = instruction;
	registers.eflags &= ~0x100; /* the trap flag */
	registers.orig_rax = -1;
	registers.rax = number;
	registers.rdi = arguments[0];
	registers.rsi = arguments[1];
	registers.rdx = arguments[2];
	registers.r10 = arguments[3];
	registers.r8 = arguments[4];
	registers.r9 = arguments[5];
	if (trace(PTRACE_SETSIGMASK, thread->id, 8, &everything) || trace(PTRACE_SETREGS, thread->id, 0, &registers) ||
	    trace(PTRACE_SYSCALL, thread->id, 0, NULL))
		return -1;
	return await_stop(thread, 1);
}

static int result_of(struct thread *thread, int64_t *result)
{
	return trace(PTRACE_PEEKUSR, thread->id, __builtin_offsetof(struct user_regs_struct, rax), result);
}

static int complete(struct thread *thread, uint64_t instruction, int64_t number, const int64_t *arguments, int64_t *result)
{
	return begin(thread, instruction, number, arguments) || trace(PTRACE_SYSCALL, thread->id, 0, NULL) ||
	       await_stop(thread, 1) || result_of(thread, result);
}

static void put_back(struct thread *thread, int with_mask)
{
	int cause = errno;

	trace(PTRACE_SETREGS, thread->id, 0, &thread->registers);
	if (with_mask)
		trace(PTRACE_SETSIGMASK, thread->id, 8, &thread->mask);
	if (thread->stopped_by)
		kill(thread->id, thread->stopped_by);
	errno = cause;
}

/* The data lies in a mapping of its own, so that none of the program's memory is touched. */
static int call(struct request *request, void *data)
{
	struct thread thread = { .id = request->thread };
	int64_t mapping[6] = { 0, request->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1 };
	int64_t arguments[6], place = 0, ignored;
	int failed = 0, cause, reenters = request->kind == REENTER;

	if (save(&thread))
		return -1;
	if (request->size && !(failed = complete(&thread, request->instruction, SYS_mmap, mapping, &place))) {
		errno = -place;
		failed = place < 0 || copy(thread.id, data, place, request->size, 1);
	}
	for (int index = 0; index < 6; index++)
		arguments[index] = request->arguments[index] + (request->pointers >> index & 1 ? place : 0);
	if (!failed && reenters)
		failed = begin(&thread, request->instruction, request->number, arguments) ||
			 trace(PTRACE_SETSIGMASK, thread.id, 8, &thread.mask) || interrupt(&thread) ||
			 result_of(&thread, &request->result);
	else if (!failed)
		failed = complete(&thread, request->instruction, request->number, arguments, &request->result) ||
			 (request->size && copy(thread.id, data, place, request->size, 0));
	cause = errno;
	if (!failed && reenters)
		thread.registers.rax = request->result;
	if ((mapping[0] = place) > 0)
		complete(&thread, request->instruction, SYS_munmap, mapping, &ignored);
	/* A call like ppoll has put a signal mask of its own in place, which must stay until the thread goes on. */
	if (failed || !reenters || place)
		interrupt(&thread);
	put_back(&thread, failed || !reenters || place);
	errno = cause;
	return failed;
}

static int enter(struct request *request)
{
	struct thread thread = { .id = request->thread }, *more = realloc(entered, (entered_count + 1) * sizeof(thread));

	if (!more || (entered = more, save(&thread)))
		return -1;
	entered[entered_count++] = thread;
	return begin(&entered[entered_count - 1], request->instruction, request->number, request->arguments) ||
	       trace(PTRACE_SYSCALL, thread.id, 0, NULL);
}

static int leave(size_t index, int64_t *result)
{
	struct thread thread = entered[index];
	int failed;

	entered[index] = entered[--entered_count];
	failed = trace(PTRACE_INTERRUPT, thread.id, 0, NULL) || await_stop(&thread, 1) || result_of(&thread, result);
	if (!failed)
		thread.registers.rax = *result;
	failed |= interrupt(&thread);
	put_back(&thread, 1);
	return failed;
}

static int extended(struct request *request)
{
	enum { IN_USE = 512 / 4, XSAVE_LEAF = 0xd, PKRU = 9 };
	static uint32_t area[(64 << 10) / 4];
	static unsigned size, offset = -1;
	struct iovec vector = { area, sizeof(area) };
	unsigned ignored;

	if (offset == -1u && !__get_cpuid_count(XSAVE_LEAF, PKRU, &size, &offset, &ignored, &ignored))
		offset = 0;
	request->result = 0;
	if (trace(PTRACE_GETREGSET, request->thread, NT_X86_XSTATE, &vector))
		return errno != ENODEV; /* a processor without XSAVE */
	request->result = (uint64_t)area[IN_USE] << 32 | (size ? area[offset / 4] : 0);
	if (request->kind == GET_EXTENDED || !size)
		return 0;
	area[IN_USE] |= 1 << PKRU;
	area[offset / 4] = request->number;
	return trace(PTRACE_SETREGSET, request->thread, NT_X86_XSTATE, &vector);
}

static int stopped_by(struct request *request)
{
	struct thread thread = { .id = request->thread };
	siginfo_t cause;

	if (interrupt(&thread) || trace(PTRACE_GETSIGINFO, thread.id, 0, &cause))
		return -1;
	request->result = cause.si_signo == SIGTRAP ? 0 : cause.si_signo;
	return 0;
}

/* The thread takes a SIGSTOP, which cannot be ignored, and is given the wanted signal in its place. */
static int stop(struct request *request)
{
	struct thread thread = { .id = request->thread };
	uint64_t others = ~(1ull << ((request->number - 1) & 63));
	int status, failed;

	if (!request->number)
		return interrupt(&thread);
	if (save(&thread))
		return -1;
	failed = trace(PTRACE_SETSIGMASK, thread.id, 8, &others) || syscall(SYS_tkill, thread.id, SIGSTOP);
	do
		failed = failed || trace(PTRACE_CONT, thread.id, 0, NULL) || waitpid(thread.id, &status, __WALL) < 0;
	while (!failed && status >> 16);
	failed = failed || trace(PTRACE_INTERRUPT, thread.id, 0, NULL) ||
		 trace(PTRACE_CONT, thread.id, 0, (void *)request->number) || await_stop(&thread, 0);
	put_back(&thread, 1);
	return failed;
}

static int carry_out(struct request *request, void *data)
{
	struct thread thread = { .id = request->thread };
	uint64_t dispatch[4] = { 0 };

	errno = EINVAL;
	switch (request->kind) {
	case GET:
		return request->size != sizeof(thread.registers) || trace(PTRACE_GETREGS, thread.id, 0, data);
	case SET:
		return request->size != sizeof(thread.registers) || interrupt(&thread) ||
		       (memcpy(&thread.registers, data, request->size), put_back(&thread, 0), 0);
	case CALL:
	case REENTER:
		return call(request, data);
	case ENTER:
		return enter(request);
	case LEAVE:
		for (size_t index = entered_count; index--;)
			if (entered[index].id == thread.id)
				return leave(index, &request->result);
		return -1;
	case GET_EXTENDED:
	case SET_PKRU:
		return extended(request);
	case STOPPED_BY:
		return stopped_by(request);
	case STOP:
		return stop(request);
	case DISPATCHES: /* kernels before 6.4 do not tell */
		trace(GET_DISPATCH, thread.id, sizeof(dispatch), dispatch);
		request->result = dispatch[0];
		return 0;
	}
	return -1;
}

static void leave_all(void)
{
	for (int64_t ignored; entered_count;)
		leave(0, &ignored);
}
#else
static int carry_out(struct request *request, void *data __attribute__((unused)))
{
	errno = ENOSYS;
	return request->kind != DISPATCHES;
}

static void leave_all(void)
{
}
#endif

int answer_requests(int socket)
{
	static int64_t message[(128 << 10) / sizeof(int64_t)];
	long size = syscall(SYS_recvfrom, socket, message, sizeof(message), 0, NULL, NULL);

	for (long at = 0; at + (long)sizeof(struct request) <= size;) {
		struct request *request = (void *)((char *)message + at);

		at += sizeof(*request) + (request->size + 7) / 8 * 8;
		request->error = at > size ? EINVAL : carry_out(request, request + 1) ? errno : 0;
	}
	if (size > 0 && send(socket, message, size, MSG_NOSIGNAL) == size)
		return 1;
	leave_all();
	return 0;
}
