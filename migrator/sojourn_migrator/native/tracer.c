/*
 * Makes system calls inside threads that this process has stopped with ptrace. The threads run none of their own
 * instructions, except in STEP_OUT. This file is a part of both the CRIU preload library and the program `seize`.
 *
 * A message is a series of requests, each followed by its data. The answer is the same message with the results filled
 * in. linux/remote_syscalls.py sends the messages. Each message leaves its threads as it found them, so the sender may
 * die at any time.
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
	GET, /* Copy the registers into the data. */
	SET, /* Set the registers from the data. */
	CALL, /* Make a call, and wait until it returns. */
	REENTER, /* Make a call and interrupt it at once. Its result becomes that of the thread's own call. */
	ENTER, /* Make a call, and let the thread sleep in it. */
	LEAVE, /* Interrupt the call of ENTER. Its result becomes that of the thread's own call. */
	DISPATCHES, /* Return whether the thread uses syscall user dispatch, which turns calls into signals. */
	GET_EXTENDED, /* Return the mask of the XSAVE components in use in the upper half, and PKRU in the lower. */
	SET_PKRU, /* Set PKRU, the rights to protection keys, to `number`. */
	STOPPED_BY, /* Return the signal that has stopped the thread's process, or 0. */
	STOP, /* Stop the process with the signal `number`. With 0, join a stop that another thread has begun. */
	GET_VECTORS, /* Copy the thread's `vector_state` into the data. This is only for arm64. */
	STEP_OUT, /* Step the thread until it is outside the range of the two arguments, and return whether it is. */
};

/* What a CALL leaves in place for the next request of the same message, which must be a CALL too. */
enum sequel {
	SAME_THREAD = 1 << 8, /* The thread stays at the end of its call. */
	SAME_DATA = 1 << 9, /* The mapping for the data stays. Both calls are in one process, and need at most a page. */
};

struct request {
	int64_t kind, thread;
	int64_t instruction; /* The address of a `syscall` instruction. */
	int64_t number, arguments[6];
	int64_t pointers; /* A bit for each argument that is an offset into the data, and `enum sequel`. */
	int64_t size; /* The size of the data, which is padded to a multiple of 8 bytes. */
	int64_t error; /* The errno if the request could not be carried out, or 0. */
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
	int stopped_by; /* SIGSTOP if one arrived meanwhile. No mask blocks it, and it must be sent again. */
};

static struct thread *entered;
static size_t entered_count;

static long trace(int request, pid_t thread, long address, void *data)
{
	return syscall(SYS_ptrace, request, thread, address, data);
}

static int copy_memory(pid_t thread, void *ours, uint64_t theirs, size_t size, int to_thread)
{
	struct iovec here = { ours, size }, there = { (void *)theirs, size };

	errno = EFAULT;
	return (to_thread ? process_vm_writev : process_vm_readv)(thread, &here, 1, &there, 1, 0) == (ssize_t)size ? 0 : -1;
}

/* Wait for a system call stop if `at_call` is set, and otherwise for PTRACE_INTERRUPT's stop. Skip other stops. */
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
		if (at_call && !interrupted && number != SIGSTOP) /* The instruction has faulted. */
			return -1;
		if (!at_call) /* Any other stop cancels the pending interruption, so repeat it. */
			trace(PTRACE_INTERRUPT, thread->id, 0, NULL);
		if (trace(at_call ? PTRACE_SYSCALL : PTRACE_CONT, thread->id, 0, NULL))
			return -1;
	}
}

/* Stop the thread with PTRACE_INTERRUPT. Only after this kind of stop does the kernel restart the thread's own call. */
static int interrupt(struct thread *thread)
{
	trace(PTRACE_INTERRUPT, thread->id, 0, NULL);
	trace(PTRACE_CONT, thread->id, 0, NULL); /* This fails harmlessly if the thread is not stopped. */
	return await_stop(thread, 0);
}

/*
 * Abort the restartable sequence (rseq) that the thread is in, if any. The kernel does that after any stop, but would
 * no longer do so once the thread has executed an instruction elsewhere.
 */
static void abort_rseq(struct thread *thread)
{
	uint64_t configuration[3], address;
	struct {
		uint64_t version_and_flags, start, length, abort;
	} sequence;

	if ((int64_t)thread->registers.orig_rax < 0 && trace(GET_RSEQ, thread->id, sizeof(configuration), configuration) > 0 &&
	    configuration[0] && !copy_memory(thread->id, &address, configuration[0] + 8, sizeof(address), 0) && address &&
	    !copy_memory(thread->id, &sequence, address, sizeof(sequence), 0) && thread->registers.rip - sequence.start < sequence.length)
		thread->registers.rip = sequence.abort;
}

static int save_thread(struct thread *thread)
{
	if (trace(PTRACE_GETREGS, thread->id, 0, &thread->registers) || trace(PTRACE_GETSIGMASK, thread->id, 8, &thread->mask))
		return -1;
	abort_rseq(thread);
	return 0;
}

/* Run the thread as far as the entry of the system call, with every signal blocked. */
static int begin_call(struct thread *thread, uint64_t instruction, int64_t number, const int64_t *arguments)
{
	struct user_regs_struct registers = thread->registers;
	uint64_t all_signals = -1;

	registers.rip = instruction;
	registers.eflags &= ~0x100; /* Clear the trap flag. */
	registers.orig_rax = -1;
	registers.rax = number;
	registers.rdi = arguments[0];
	registers.rsi = arguments[1];
	registers.rdx = arguments[2];
	registers.r10 = arguments[3];
	registers.r8 = arguments[4];
	registers.r9 = arguments[5];
	if (trace(PTRACE_SETSIGMASK, thread->id, 8, &all_signals) || trace(PTRACE_SETREGS, thread->id, 0, &registers) ||
	    trace(PTRACE_SYSCALL, thread->id, 0, NULL))
		return -1;
	return await_stop(thread, 1);
}

static int result_of(struct thread *thread, int64_t *result)
{
	return trace(PTRACE_PEEKUSR, thread->id, __builtin_offsetof(struct user_regs_struct, rax), result);
}

static int run_call(struct thread *thread, uint64_t instruction, int64_t number, const int64_t *arguments, int64_t *result)
{
	return begin_call(thread, instruction, number, arguments) || trace(PTRACE_SYSCALL, thread->id, 0, NULL) ||
	       await_stop(thread, 1) || result_of(thread, result);
}

static void restore_thread(struct thread *thread, int with_mask)
{
	int saved_errno = errno;

	trace(PTRACE_SETREGS, thread->id, 0, &thread->registers);
	if (with_mask)
		trace(PTRACE_SETSIGMASK, thread->id, 8, &thread->mask);
	if (thread->stopped_by)
		kill(thread->id, thread->stopped_by);
	errno = saved_errno;
}

/* Carry out CALL or REENTER. The data gets a temporary mapping, so that none of the program's memory is touched. */
static int call(struct request *request, void *data)
{
	static struct thread left_thread;
	static int64_t left_data_at;
	struct thread thread = left_thread.id ? left_thread : (struct thread){ .id = request->thread };
	int64_t mapping[6] = { 0, request->size ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1 };
	int64_t arguments[6], data_at = left_data_at, ignored;
	int failed = !left_thread.id && save_thread(&thread), saved_errno, reenters = request->kind == REENTER;

	left_thread.id = left_data_at = 0;
	if (failed)
		return -1;
	if (request->size && !data_at && !(failed = run_call(&thread, request->instruction, SYS_mmap, mapping, &data_at))) {
		errno = -data_at;
		failed = data_at < 0;
	}
	failed = failed || (request->size && copy_memory(thread.id, data, data_at, request->size, 1));
	for (int index = 0; index < 6; index++)
		arguments[index] = request->arguments[index] + (request->pointers >> index & 1 ? data_at : 0);
	if (!failed && reenters)
		failed = begin_call(&thread, request->instruction, request->number, arguments) ||
			 trace(PTRACE_SETSIGMASK, thread.id, 8, &thread.mask) || interrupt(&thread) ||
			 result_of(&thread, &request->result);
	else if (!failed)
		failed = run_call(&thread, request->instruction, request->number, arguments, &request->result) ||
			 (request->size && copy_memory(thread.id, data, data_at, request->size, 0));
	saved_errno = errno;
	if (!failed && reenters)
		thread.registers.rax = request->result;
	if (!failed && request->pointers & SAME_DATA)
		left_data_at = data_at;
	else if ((mapping[0] = data_at) > 0)
		run_call(&thread, request->instruction, SYS_munmap, mapping, &ignored);
	if (!failed && request->pointers & SAME_THREAD) {
		left_thread = thread;
		return 0;
	}
	/* A call like ppoll has installed its own signal mask, which must stay until the thread resumes. */
	if (failed || !reenters || data_at)
		interrupt(&thread);
	restore_thread(&thread, failed || !reenters || data_at);
	errno = saved_errno;
	return failed;
}

static int enter(struct request *request)
{
	struct thread thread = { .id = request->thread }, *grown = realloc(entered, (entered_count + 1) * sizeof(thread));

	if (!grown || (entered = grown, save_thread(&thread)))
		return -1;
	entered[entered_count++] = thread;
	return begin_call(&entered[entered_count - 1], request->instruction, request->number, request->arguments) ||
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
	restore_thread(&thread, 1);
	return failed;
}

static int access_xsave(struct request *request)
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
		return errno != ENODEV; /* ENODEV means that the processor has no XSAVE. */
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
	siginfo_t info;

	if (interrupt(&thread) || trace(PTRACE_GETSIGINFO, thread.id, 0, &info))
		return -1;
	request->result = info.si_signo == SIGTRAP ? 0 : info.si_signo;
	return 0;
}

/* Carry out STOP. The thread is sent SIGSTOP, which cannot be ignored, and the wanted signal is delivered instead. */
static int stop(struct request *request)
{
	struct thread thread = { .id = request->thread };
	uint64_t others = ~(1ull << ((request->number - 1) & 63));
	int status, failed;

	if (!request->number)
		return interrupt(&thread);
	if (save_thread(&thread))
		return -1;
	failed = trace(PTRACE_SETSIGMASK, thread.id, 8, &others) || syscall(SYS_tkill, thread.id, SIGSTOP);
	do
		failed = failed || trace(PTRACE_CONT, thread.id, 0, NULL) || waitpid(thread.id, &status, __WALL) < 0;
	while (!failed && status >> 16);
	failed = failed || trace(PTRACE_INTERRUPT, thread.id, 0, NULL) ||
		 trace(PTRACE_CONT, thread.id, 0, (void *)request->number) || await_stop(&thread, 0);
	restore_thread(&thread, 1);
	return failed;
}

/* Carry out STEP_OUT. A fault ends the steps, and the thread meets that fault again when it resumes. */
static int step_out(struct request *request)
{
	enum { MOST_STEPS = 5000 };
	struct thread thread = { .id = request->thread };
	uint64_t others = ~(1ull << (SIGTRAP - 1) | 1ull << (SIGSEGV - 1) | 1ull << (SIGBUS - 1));
	uint64_t start = request->arguments[0], size = request->arguments[1] - start;
	int status, failed;

	if (save_thread(&thread))
		return -1;
	failed = trace(PTRACE_SETSIGMASK, thread.id, 8, &others);
	for (int steps = request->result = 0; !failed && !request->result && steps < MOST_STEPS; steps++) {
		failed = trace(PTRACE_SINGLESTEP, thread.id, 0, NULL) || waitpid(thread.id, &status, __WALL) < 0 ||
			 trace(PTRACE_GETREGS, thread.id, 0, &thread.registers);
		if (failed || status >> 16)
			continue;
		if (WSTOPSIG(status) == SIGSTOP)
			thread.stopped_by = SIGSTOP;
		else if (WSTOPSIG(status) != SIGTRAP)
			break;
		else
			request->result = thread.registers.rip - start >= size;
	}
	failed |= interrupt(&thread);
	restore_thread(&thread, 1);
	return failed;
}

static int execute_request(struct request *request, void *data)
{
	struct thread thread = { .id = request->thread };
	uint64_t dispatch[4] = { 0 };

	errno = EINVAL;
	switch (request->kind) {
	case GET:
		return request->size != sizeof(thread.registers) || trace(PTRACE_GETREGS, thread.id, 0, data);
	case SET:
		return request->size != sizeof(thread.registers) || interrupt(&thread) ||
		       (memcpy(&thread.registers, data, request->size), restore_thread(&thread, 0), 0);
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
		return access_xsave(request);
	case STOPPED_BY:
		return stopped_by(request);
	case STOP:
		return stop(request);
	case STEP_OUT:
		return step_out(request);
	case DISPATCHES: /* Kernels before 6.4 do not report this, and the result is then 0. */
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
static int execute_request(struct request *request, void *data __attribute__((unused)))
{
#ifdef __aarch64__
	errno = EINVAL;
	if (request->kind == GET_VECTORS)
		return request->size != sizeof(struct vector_state) || read_vector_state(request->thread, data);
#endif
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
		request->error = at > size ? EINVAL : execute_request(request, request + 1) ? errno : 0;
	}
	if (size > 0 && send(socket, message, size, MSG_NOSIGNAL) == size)
		return 1;
	leave_all();
	return 0;
}
