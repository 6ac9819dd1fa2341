/*
 * The program that the self-test moves. It is not a Python script, because any user must be able to run it.
 *
 * The program changes every seventh page of its memory, sends a byte into a TCP connection to itself, and prints a dot.
 * For each byte of input, it checks all of its memory and the byte in the connection, and then does that again.
 */
#include <netinet/in.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { PAGES = 768, WORDS = 4096 / sizeof(uint64_t) }; /* 3 MiB are enough for pre-copy and lazy pages. */

static unsigned char written_in[PAGES]; /* The step in which each page was last written. */

static void require(int condition, const char *problem)
{
	if (!condition) {
		puts(problem);
		exit(1);
	}
}

static uint64_t content_of(size_t word)
{
	return (word + 1) << 8 | written_in[word / WORDS];
}

static void connect_to_self(int *near, int *far)
{
	struct sockaddr_in place = { .sin_family = AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
	struct sockaddr *address = (struct sockaddr *)&place;
	socklen_t size = sizeof(place);
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	*near = socket(AF_INET, SOCK_STREAM, 0);
	require(!bind(listener, address, size) && !listen(listener, 1) && !getsockname(listener, address, &size) &&
		!connect(*near, address, size) && (*far = accept(listener, NULL, NULL)) >= 0, "it cannot connect to itself");
}

int main(void)
{
	volatile uint64_t *memory = malloc(PAGES * WORDS * sizeof(*memory));
	unsigned char received[2];
	int near, far = -1;

	require(memory != NULL, "it has no memory");
	connect_to_self(&near, &far);
	for (unsigned char step = 0;; step++) {
		for (size_t page = step; page < PAGES; page += step ? 7 : 1) {
			written_in[page] = step;
			for (size_t word = page * WORDS; word < (page + 1) * WORDS; word++)
				memory[word] = content_of(word);
		}
		require(write(near, &step, 1) == 1, "its TCP connection is broken");
		if (write(1, ".", 1) != 1 || read(0, received, 1) != 1)
			return 0;
		for (size_t word = 0; word < PAGES * WORDS; word++)
			require(memory[word] == content_of(word), "its memory has changed");
		require(read(far, received, 2) == 1 && received[0] == step, "its TCP connection has lost data");
	}
}
