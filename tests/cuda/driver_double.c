/* A stand-in for the CUDA driver, with two devices.
 *
 * It is stricter than the real one. Queued work runs only when something waits for it, device
 * addresses fault when the host touches them, new memory holds garbage, and every misuse is
 * recorded for the tests to find. Where cuda.h is at hand, the compiler checks each signature. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if __has_include(<cuda.h>)
#include <cuda.h>
#else
typedef unsigned CUresult, CUpointer_attribute;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef void *CUcontext, *CUstream, *CUevent;
typedef struct { char reserved[64]; } CUipcMemHandle;
#endif

enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, ALREADY_REGISTERED = 712,
};
enum { DEVICES = 2, MOST = 8192, GARBAGE = 0xAB, ANY = -1, CONTEXTS = 0x1000, HANDLES = 0x10000 };
static const size_t CAPACITY = (size_t)1 << 30;

typedef enum { UNUSED, DEVICE, OPENED, HOST, REGISTERED } Kind;
typedef struct { pid_t pid; int fd; size_t len; long serial; } Identity;
typedef struct { Kind kind; uintptr_t start; char *bytes; int device, openings; Identity id; } Range;
/* The work of one stream, or with ANY of a whole device, up to a serial number. */
typedef struct { int device, stream; long serial; } Point;
typedef struct Work {
    struct Work *next;
    Point at, awaited;
    char *to, *from, *snapshot;
    size_t len;
    int byte;
} Work;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pid_t initialised_by;
static int active[DEVICES], stream_devices[MOST] = {0, 1}, stream_count = DEVICES, range_count;
static struct { int alive; Point point; } events[MOST];
static Range ranges[MOST];
static Work *queue;
static long serial, pageable_bytes, most_queued, waits_with_gil, failure_countdown, failure_code;
static long downloads, downloaded_bytes, downloads_on_default_stream, stream_waits, device_waits;
/* Staged bytes went to memory that the driver allocated, and so are copied once more. */
static long registrations, unregistrations, staged_bytes;
static char misuses[4096], failing[64];
static __thread int stack[16], depth;

static CUresult misuse(const char *function, const char *what, CUresult code) {
    size_t used = strlen(misuses);
    snprintf(misuses + used, sizeof misuses - used, "%s: %s\n", function, what);
    return code;
}

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&mutex); }

#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
#define REQUIRE(condition, code) if (!(condition)) return misuse(__func__, #condition, code)
#define ENTER \
    if (initialised_by != getpid()) return NOT_INITIALIZED; \
    LOCKED; \
    if (!strcmp(failing, __func__) && failure_countdown-- == 0) return failure_code
#define IN_CONTEXT ENTER; REQUIRE(depth > 0, INVALID_CONTEXT)
#define CURRENT stack[depth - 1]
#define ON_STREAM \
    IN_CONTEXT; \
    int stream = stream_of(handle); \
    REQUIRE(stream >= 0 && stream_devices[stream] == CURRENT, INVALID_HANDLE)
#define WITH_EVENT \
    uintptr_t index = (uintptr_t)event - HANDLES; \
    REQUIRE(index < MOST && events[index].alive, INVALID_HANDLE)

static int stream_of(CUstream handle) {
    uintptr_t index = (uintptr_t)handle - HANDLES;
    return (uintptr_t)handle <= 1 ? CURRENT : index < (uintptr_t)stream_count ? (int)index : -1;
}

static int device_of(CUcontext context) {
    uintptr_t device = (uintptr_t)context - CONTEXTS;
    return device < DEVICES && active[device] ? (int)device : -1;
}

static Range *range_at(uintptr_t address) {
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (range->kind && address - range->start < range->id.len) return range;
    return NULL;
}

static void add_range(Range added) {
    Range *range = ranges;
    while (range->kind) range++;
    if (range == ranges + range_count && ++range_count == MOST) abort();
    *range = added;
}

/* Where the host reaches these bytes of `device`, if they all lie in one allocation. */
static char *device_bytes(CUdeviceptr address, size_t len, int device) {
    Range *range = range_at(address);
    if (!range || range->kind > OPENED || range->device != device) return NULL;
    size_t offset = address - range->start;
    return len <= range->id.len - offset ? range->bytes + offset : NULL;
}

/* 1 for pinned bytes, 0 for pageable ones, and -1 for any other. */
static int pinning(const void *bytes, size_t len) {
    Range *range = range_at((uintptr_t)bytes);
    if (!range) return 0;
    return range->kind >= HOST && (uintptr_t)bytes + len <= range->start + range->id.len ? 1 : -1;
}

static Work **first_before(Point point) {
    for (Work **link = &queue; *link && (*link)->at.serial <= point.serial; link = &(*link)->next) {
        Point at = (*link)->at;
        if (at.device == point.device && (point.stream == ANY || at.stream == point.stream))
            return link;
    }
    return NULL;
}

static void run_until(Point point) {
    for (Work **link; (link = first_before(point));) {
        Work *work = *link;
        *link = work->next;
        run_until(work->awaited);
        if (work->from) memcpy(work->to, work->from, work->len);
        else if (work->to) memset(work->to, work->byte, work->len);
        free(work->snapshot), free(work);
    }
}

static Point now(int stream) { return (Point){CURRENT, stream, serial}; }

static void note_blocking_call(void) {
    int (*holds_gil)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Check");
    waits_with_gil += holds_gil();
}

static CUresult wait_for(int stream) {
    note_blocking_call();
    stream == ANY ? device_waits++ : stream_waits++;
    run_until(now(stream));
    return 0;
}

static CUresult enqueue(int stream, Work work) {
    Work **link = &queue;
    long queued = 1;
    for (; *link; link = &(*link)->next) queued++;
    if (queued > most_queued) most_queued = queued;
    serial++, work.at = now(stream);
    *(*link = malloc(sizeof work)) = work;
    return 0;
}

static int is_awaited(const Range *range) {
    for (Work *work = queue; work; work = work->next)
        if ((size_t)(work->to - range->bytes) < range->id.len
            || (size_t)(work->from - range->bytes) < range->id.len) return 1;
    return 0;
}

static uintptr_t map_device(Kind kind, int fd, Identity id) {
    void *start = mmap(NULL, id.len + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *bytes = mmap(NULL, id.len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (kind == DEVICE) memset(bytes, GARBAGE, id.len);
    add_range((Range){kind, (uintptr_t)start, bytes, CURRENT, 1, id});
    return (uintptr_t)start;
}

/* Device addresses are never used again, so a stale one is always noticed. */
static CUresult release(const char *function, uintptr_t start, Kind kind) {
    Range *range = range_at(start);
    if (!range || range->start != start || range->kind != kind)
        return misuse(function, "not the start of such memory", INVALID_VALUE);
    if (--range->openings > 0) return 0;
    if (is_awaited(range)) return misuse(function, "queued work uses the memory", INVALID_VALUE);
    if (kind == DEVICE) memset(range->bytes, GARBAGE, range->id.len), close(range->id.fd);
    if (kind != REGISTERED) munmap(range->bytes, range->id.len);
    range->kind = UNUSED;
    return 0;
}

CUresult cuInit(unsigned flags) {
    if (!initialised_by) initialised_by = getpid();
    ENTER; REQUIRE(flags == 0, INVALID_VALUE);
    return 0;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
    *text = (int)code == OUT_OF_MEMORY ? "out of memory" : "refused by the test double";
    return 0;
}

CUresult cuDeviceGetCount(int *count) { ENTER; *count = DEVICES; return 0; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER; REQUIRE((unsigned)ordinal < DEVICES, INVALID_DEVICE);
    *device = ordinal;
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER; REQUIRE((unsigned)device < DEVICES, INVALID_DEVICE);
    active[device] = 1, *context = (CUcontext)(uintptr_t)(CONTEXTS + device);
    return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    ENTER; REQUIRE((unsigned)device < DEVICES, INVALID_DEVICE);
    *flags = 0, *is_active = active[device];
    return 0;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER; REQUIRE(device_of(context) >= 0 && depth < 16, INVALID_CONTEXT);
    stack[depth++] = device_of(context);
    return 0;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    IN_CONTEXT;
    *context = (CUcontext)(uintptr_t)(CONTEXTS + stack[--depth]);
    return 0;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    ENTER;
    return depth ? (*device = CURRENT, 0) : INVALID_CONTEXT;
}

CUresult cuCtxSynchronize(void) { IN_CONTEXT; return wait_for(ANY); }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t len) {
    IN_CONTEXT; REQUIRE(len > 0, INVALID_VALUE);
    if (len > CAPACITY) return OUT_OF_MEMORY;
    int fd = memfd_create("device", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, len)) return OUT_OF_MEMORY;
    *address = map_device(DEVICE, fd, (Identity){getpid(), fd, len, ++serial});
    return 0;
}

CUresult cuMemFree_v2(CUdeviceptr address) { IN_CONTEXT; return release(__func__, address, DEVICE); }

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *len, CUdeviceptr address) {
    IN_CONTEXT; REQUIRE(device_bytes(address, 1, CURRENT), INVALID_VALUE);
    *base = range_at(address)->start, *len = range_at(address)->id.len;
    return 0;
}

CUresult cuMemHostAlloc(void **ptr, size_t len, unsigned flags) {
    IN_CONTEXT; REQUIRE(len > 0 && flags == 1, INVALID_VALUE);
    if (len > CAPACITY) return OUT_OF_MEMORY;
    *ptr = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    add_range((Range){HOST, (uintptr_t)*ptr, memset(*ptr, GARBAGE, len), ANY, 1, {.len = len}});
    return 0;
}

CUresult cuMemFreeHost(void *ptr) { IN_CONTEXT; return release(__func__, (uintptr_t)ptr, HOST); }

CUresult cuMemHostRegister_v2(void *ptr, size_t len, unsigned flags) {
    IN_CONTEXT; REQUIRE(len > 0 && flags == 1, INVALID_VALUE);
    REQUIRE(!range_at((uintptr_t)ptr) && !range_at((uintptr_t)ptr + len - 1), ALREADY_REGISTERED);
    note_blocking_call(), registrations++;
    add_range((Range){REGISTERED, (uintptr_t)ptr, ptr, ANY, 1, {.len = len}});
    return 0;
}

CUresult cuMemHostUnregister(void *ptr) {
    IN_CONTEXT; REQUIRE(msync(ptr, 1, MS_ASYNC) == 0, INVALID_VALUE);
    note_blocking_call(), unregistrations++;
    return release(__func__, (uintptr_t)ptr, REGISTERED);
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    IN_CONTEXT; REQUIRE(attribute == 2, INVALID_VALUE);
    Range *range = range_at(address);
    return range ? (*(unsigned *)value = range->kind >= HOST ? 1 : 2, 0) : INVALID_VALUE;
}

/* Pageable bytes are taken at once, but reach the device no sooner than pinned ones. */
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t len, CUstream handle) {
    ON_STREAM;
    Work work = {.to = device_bytes(to, len, CURRENT), .from = (char *)from, .len = len};
    REQUIRE(work.to && pinning(from, len) >= 0, INVALID_VALUE);
    if (!pinning(from, len))
        work.from = work.snapshot = memcpy(malloc(len), from, len), pageable_bytes += len;
    return enqueue(stream, work);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t len, CUstream handle) {
    ON_STREAM;
    Work work = {.to = to, .from = device_bytes(from, len, CURRENT), .len = len};
    REQUIRE(work.from && pinning(to, len) >= 0, INVALID_VALUE);
    enqueue(stream, work);
    downloads++, downloaded_bytes += len, downloads_on_default_stream += stream < DEVICES;
    if (pinning(to, len)) staged_bytes += range_at((uintptr_t)to)->kind == HOST ? len : 0;
    if (!pinning(to, len)) run_until(now(stream)), pageable_bytes += len;
    return 0;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream handle) {
    ON_STREAM;
    Work work = {.to = device_bytes(to, len, CURRENT), .from = device_bytes(from, len, CURRENT), .len = len};
    REQUIRE(work.to && work.from && (to + len <= from || from + len <= to), INVALID_VALUE);
    return enqueue(stream, work);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t len, CUstream handle) {
    ON_STREAM;
    Work work = {.to = device_bytes(to, len, device_of(to_context)), .len = len};
    work.from = device_bytes(from, len, device_of(from_context));
    REQUIRE(work.to && work.from, INVALID_VALUE);
    return enqueue(stream, work);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t len, CUstream handle) {
    ON_STREAM; REQUIRE(device_bytes(to, len, CURRENT), INVALID_VALUE);
    return enqueue(stream, (Work){.to = device_bytes(to, len, CURRENT), .byte = byte, .len = len});
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    IN_CONTEXT; REQUIRE(flags == 1 && stream_count < MOST, INVALID_VALUE);
    stream_devices[stream_count] = CURRENT, *handle = (CUstream)(uintptr_t)(HANDLES + stream_count++);
    return 0;
}

CUresult cuStreamQuery(CUstream handle) { ON_STREAM; return first_before(now(stream)) ? NOT_READY : 0; }

CUresult cuStreamSynchronize(CUstream handle) { ON_STREAM; return wait_for(stream); }

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
    ON_STREAM; WITH_EVENT; REQUIRE(flags == 0, INVALID_VALUE);
    return enqueue(stream, (Work){.awaited = events[index].point});
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT;
    uintptr_t index = 0;
    while (index < MOST && events[index].alive) index++;
    REQUIRE(flags == 2 && index < MOST, INVALID_VALUE);
    events[index].alive = 1, events[index].point = (Point){.device = CURRENT};
    *event = (CUevent)(HANDLES + index);
    return 0;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    ON_STREAM; WITH_EVENT; REQUIRE(events[index].point.device == CURRENT, INVALID_HANDLE);
    events[index].point = now(stream);
    return 0;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
    ENTER; WITH_EVENT; REQUIRE(events[index].point.device == device_of(context), INVALID_HANDLE);
    events[index].point = (Point){device_of(context), ANY, serial};
    return 0;
}

CUresult cuEventQuery(CUevent event) {
    ENTER; WITH_EVENT;
    return first_before(events[index].point) ? NOT_READY : 0;
}

CUresult cuEventDestroy_v2(CUevent event) { ENTER; WITH_EVENT; events[index].alive = 0; return 0; }

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base) {
    IN_CONTEXT;
    Range *range = range_at(base);
    REQUIRE(range && range->start == base, INVALID_VALUE);
    if (range->kind != DEVICE) return INVALID_VALUE;
    memcpy(memset(handle, 0, sizeof *handle), &range->id, sizeof range->id);
    return 0;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags) {
    IN_CONTEXT;
    Identity id;
    memcpy(&id, &handle, sizeof id);
    REQUIRE(flags == 1 && id.pid != getpid(), INVALID_CONTEXT);
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (range->kind == OPENED && !memcmp(&range->id, &id, sizeof id))
            return range->openings++, *base = range->start, 0;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", id.pid, id.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return INVALID_VALUE;
    *base = map_device(OPENED, fd, id);
    return close(fd);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) { IN_CONTEXT; return release(__func__, base, OPENED); }

/* What the tests ask. */

const char *double_misuses(void) { return misuses; }

void double_reset_counts(void) {
    LOCKED;
    pageable_bytes = most_queued = waits_with_gil = stream_waits = device_waits = 0;
    downloads = downloaded_bytes = downloads_on_default_stream = staged_bytes = 0;
    registrations = unregistrations = 0;
}

void double_reset(void) { double_reset_counts(); LOCKED; misuses[0] = failing[0] = 0; }

#define COUNT(name) long double_##name(void) { return name; }
COUNT(downloads) COUNT(downloaded_bytes) COUNT(downloads_on_default_stream) COUNT(staged_bytes)
COUNT(stream_waits) COUNT(device_waits) COUNT(registrations) COUNT(unregistrations)

long double_waits_with_gil(void) { return waits_with_gil; }
long double_is_initialised(void) { return initialised_by != 0; }
long double_context_depth(void) { return depth; }
long double_pageable_bytes(void) { return pageable_bytes; }
long double_most_queued(void) { return most_queued; }

void double_fail(const char *function, long after, int code) {
    strcpy(failing, function), failure_countdown = after, failure_code = code;
}

static long bytes_of(Kind kind) {
    LOCKED;
    long total = 0;
    for (Range *range = ranges; range < ranges + range_count; range++)
        if (range->kind == kind) total += range->id.len;
    return total;
}

long double_device_bytes(void) { return bytes_of(DEVICE) + bytes_of(OPENED); }
long double_pinned_bytes(void) { return bytes_of(HOST); }
long double_registered_bytes(void) { return bytes_of(REGISTERED); }

long double_events(void) {
    long alive = 0;
    for (int index = 0; index < MOST; index++) alive += events[index].alive;
    return alive;
}
