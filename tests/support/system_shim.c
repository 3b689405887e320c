/* An LD_PRELOAD library that changes the clock and flock for the processes that load it.
 *
 * SHIM_CLOCK_FILE names a file with one 64-bit integer, the seconds to add to the system clock.
 * SHIM_FLOCK is "unsupported" to make flock fail, or "local" to hide other processes' locks.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *offset_seconds;
static int (*real_clock_gettime)(clockid_t, struct timespec *);

__attribute__((constructor)) static void map_clock_file(void) {
    const char *path = getenv("SHIM_CLOCK_FILE");
    int fd = path ? open(path, O_RDONLY) : -1;
    if (fd >= 0) {
        void *mapping = mmap(NULL, sizeof *offset_seconds, PROT_READ, MAP_SHARED, fd, 0);
        offset_seconds = mapping == MAP_FAILED ? NULL : mapping;
        close(fd);
    }
}

int clock_gettime(clockid_t clock_id, struct timespec *result) {
    if (!real_clock_gettime)
        real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    int status = real_clock_gettime(clock_id, result);
    if (status == 0 && clock_id == CLOCK_REALTIME && offset_seconds)
        result->tv_sec += *offset_seconds;
    return status;
}

int flock(int fd, int operation) {
    const char *mode = getenv("SHIM_FLOCK");
    if (!mode)
        return syscall(SYS_flock, fd, operation);
    errno = ENOSYS;
    return strcmp(mode, "local") == 0 ? 0 : -1;
}
