/* Stopped children stay stopped, with their signals pending, and each stop is reported once. */
#include "family.h"

static void *rest(void *unused)
{
	for (;;)
		pause();
	return unused;
}

static pid_t stopped_by(int number, int wait_flags)
{
	pid_t pid = fork();

	if (!pid) {
		setpgid(0, 0), signal(number, SIG_DFL), pthread_create(&(pthread_t){ 0 }, NULL, rest, NULL);
		raise(number), _exit(0);
	}
	EXPECT(!waitid(P_PID, pid, &(siginfo_t){ 0 }, WSTOPPED | wait_flags));
	return pid;
}

int main(void)
{
	pid_t reported = stopped_by(SIGSTOP, 0), by_key = stopped_by(SIGTSTP, 0), doomed = stopped_by(SIGSTOP, 0);
	pid_t unreported = stopped_by(SIGTTIN, WNOWAIT);
	int status;

	kill(doomed, SIGTERM);
	/* The kernel sends SIGCHLD just after a stop can be waited for. */
	usleep(200000), signal(SIGCHLD, count_sigchld);
	disturbed();
	EXPECT(!sigchlds);
	EXPECT(waitpid(unreported, &status, WUNTRACED | WNOHANG) > 0 && status == W_STOPCODE(SIGTTIN), "%#x", status);
	EXPECT(!waitpid(-1, &status, WUNTRACED | WCONTINUED | WNOHANG), "%#x", status);
	kill(doomed, SIGCONT);
	EXPECT(waitpid(doomed, &status, 0) == doomed && status == SIGTERM, "%#x", status);
	kill(reported, SIGCONT), kill(by_key, SIGCONT), kill(unreported, SIGCONT);
	reap(3);
}
