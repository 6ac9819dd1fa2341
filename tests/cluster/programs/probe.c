/*
 * probe none|local|global NAME...: load MPICH in that way, and print what three kinds of dlsym() say about each name.
 * probe: initialize MPI if a weak reference says that the program has it.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

extern int MPI_Init(int *, char ***) __attribute__((weak));

static const char *look_up(void *library, const char *name)
{
	void *found = dlsym(library, name);
	const char *error = dlerror();

	if (found)
		return error ? "found-with-error" : "found";
	return error && strstr(error, name) ? "missing" : "missing-without-error";
}

int main(int argc, char **argv)
{
	if (argc == 1) {
		if (MPI_Init)
			return MPI_Init(NULL, NULL);
		puts("serial");
		return 0;
	}
	if (strcmp(argv[1], "none") &&
	    !dlopen("libmpich.so.12", RTLD_LAZY | (strcmp(argv[1], "global") ? RTLD_LOCAL : RTLD_GLOBAL)))
		return 1;
	for (char **name = argv + 2; *name; name++)
		printf("%s %s %s %s\n", *name, look_up(RTLD_NEXT, *name), look_up(RTLD_DEFAULT, *name),
		       look_up(dlopen(NULL, RTLD_LAZY), *name));
	return 0;
}
