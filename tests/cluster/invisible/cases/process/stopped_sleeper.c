/* A process that is stopped in a sleep stays stopped, and sleeps on after SIGCONT. */
#include "case.h"

int main(void)
{
	int status;
	pid_t child = fork();

	if (!child)
		return usleep(2000000000) ? 1 : 2;
	usleep(300000);
	kill(child, SIGSTOP);
	waitpid(child, &status, WUNTRACED);
	disturbed();
	kill(child, SIGCONT);
	waitpid(child, &status, WCONTINUED);
	EXPECT(WIFCONTINUED(status), "status %x", status);
	usleep(300000);
	kill(child, SIGKILL);
	waitpid(child, &status, 0);
	EXPECT(WIFSIGNALED(status), "its sleep ended, and it exited with %d", WEXITSTATUS(status));
}
