/* How the usher finds the functions that it replaces. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stddef.h>

/* Call the C library's dlsym(), which usher_init.c replaces too. */
static inline __attribute__((always_inline)) void *real_dlsym(void *library, const char *name)
{
	static void *(*real)(void *, const char *);

	if (!real)
		real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
	return real(library, name);
}

/* Return the loaded object that contains an address, or NULL. */
static inline struct link_map *object_at(const void *address)
{
	struct link_map *object;
	Dl_info info;

	return dladdr1(address, &info, (void **)&object, RTLD_DL_LINKMAP) ? object : NULL;
}

/* Look up a symbol in a library and its dependencies. The program itself, which has no name, is not searched. */
static inline void *find_in(const struct link_map *object, const char *name)
{
	void *library = object && *object->l_name ? dlopen(object->l_name, RTLD_LAZY | RTLD_NOLOAD) : NULL, *found = NULL;

	if (library) {
		found = real_dlsym(library, name);
		dlclose(library);
	}
	return found;
}

/*
 * Look up the function that the usher replaces. RTLD_NEXT does not find a library that dlopen() has loaded, as in
 * Python. That library is usually a dependency of the caller, but after a tail call the caller is not known.
 */
static inline void *find_real(const char *name, const void *caller)
{
	static const char in_usher;
	void *found = real_dlsym(RTLD_NEXT, name) ?: find_in(object_at(caller), name);

	for (struct link_map *object = object_at(&in_usher)->l_next; object && !found; object = object->l_next)
		found = find_in(object, name);
	return found;
}
