/* Makes system calls inside stopped threads on request. tracer.c describes the requests. */
#include <stdint.h>
#include <sys/types.h>

/* What CRIU does not save of an arm64 thread's vector units. A length is 0 if the host lacks that unit. */
struct vector_state {
	int64_t sve_bytes, sme_bytes;
	int64_t has_own_length; /* A restored thread would get other lengths, or would not hand them on through exec. */
	int64_t is_live; /* The registers hold data outside their FPSIMD part, or an SME mode is on. */
};

#pragma GCC visibility push(hidden)

/* Read a stopped thread's state. Return 0, or -1 with errno set. */
int read_vector_state(pid_t thread, struct vector_state *state);

/*
 * Answer one message on the socket. Return 1 if more may follow, and 0 if the other end has sent an empty message or
 * has closed the socket.
 */
int answer_requests(int socket);

#pragma GCC visibility pop
