/* Makes system calls inside stopped threads on request. tracer.c describes the requests. */
#pragma GCC visibility push(hidden)

/*
 * Answer one message on the socket. Return 1 if more may follow, and 0 if the other end has sent an empty message or
 * has closed the socket.
 */
int answer_requests(int socket);

#pragma GCC visibility pop
