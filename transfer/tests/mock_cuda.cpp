// A mock of the CUDA driver, with two GPUs in host memory. scripts/test-mock-cuda builds it.
//
// It tests kvmesh's side of the calls, and is stricter than a driver where that is cheap:
// - The CPU cannot dereference a device address.
// - Queued work runs only when something waits for it, so a missing wait leaves stale bytes.
// - A copy that strays from the memory that its GPU may reach aborts the process, as does a call
//   that no correct program makes.
//
// The real kernels never run, and packing, graph capture and dma-bufs are absent.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace {

using u64 = uint64_t;
using Clock = std::chrono::steady_clock;

// The numbers and layouts are those of the driver's ABI.
enum Status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    NOT_SUPPORTED = 801,
};
enum DeviceAttribute { MULTIPROCESSORS = 16, HAS_DESCRIPTORS = 103 };
enum PointerAttribute { MEMORY_TYPE = 2, ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };
enum HandleType { DESCRIPTOR = 1, FABRIC = 8 };
struct Location { int type, device; };
struct Properties { int type, handle_types; Location location; };
struct Access { Location location; int flags; };
// An IPC or fabric handle. The inode tells the memory from later memory with the same descriptor.
struct Handle { u64 process, descriptor, inode, unused[5]; };

constexpr int DEVICES = 2;
constexpr u64 GRANULE = 2 << 20, HEADER_BYTES = 64 << 10, ARENA_BYTES = 64ull << 30;

void require(bool holds, const char *rule) {
    if (holds) return;
    fprintf(stderr, "mock CUDA: broken rule: %s\n", rule);
    abort();
}

u64 round_up(u64 bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }

// Physical memory: a memfd, which starts with what every process needs to know about it.
struct Memory {
    struct Header { u64 bytes; int device, handle_types; std::atomic<bool> is_freed; } *header;
    int file;

    explicit Memory(int file) : file(file) {
        header = (Header *)mmap(nullptr, HEADER_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        require(header != MAP_FAILED, "an imported descriptor is GPU memory");
    }
    ~Memory() { munmap(header, HEADER_BYTES), close(file); }
};
using Shared = std::shared_ptr<Memory>;

enum class Kind { Plain, Pool, Imported, Vmm };
struct Mapping {
    u64 bytes;
    Shared memory;
    Kind kind;
    unsigned devices_with_access;
    int opened = 1;
};
struct Range { u64 bytes; };

struct Context { bool is_retained; unsigned peers; };
struct Work { Clock::time_point due; std::function<void()> run; };
struct Stream { int device; std::deque<Work> queue; };
struct Event { int device; std::shared_ptr<Stream> stream; std::shared_ptr<bool> is_reached; };
struct Kernel { int device; std::string name; };

// It is never destroyed, as other threads still call in while the process exits.
struct Driver {
    std::mutex mutex;
    // Device addresses lie in its first half, and their bytes at the same offset in the second.
    u64 arena = 0;
    Context contexts[DEVICES] = {};
    std::map<u64, Range> reserved, page_locked;
    std::map<u64, Mapping> mapped;
    std::map<u64, std::shared_ptr<Stream>> streams;
    u64 last_stream = 100;
} &driver = *new Driver;

thread_local int context_stack[16], context_depth, capture_mode;
thread_local u64 calls;

struct Call : std::unique_lock<std::mutex> {
    Call() : unique_lock(driver.mutex) { calls++; }
};

int current() {
    require(context_depth > 0, "a context is current");
    return context_stack[context_depth - 1];
}

struct CallInContext : Call { int device = current(); };

template <typename T>
std::pair<const u64, T> *holding(std::map<u64, T> &ranges, u64 address) {
    auto after = ranges.upper_bound(address);
    if (after == ranges.begin()) return nullptr;
    auto &found = *--after;
    return address - found.first < found.second.bytes ? &found : nullptr;
}

template <typename T>
bool overlaps(std::map<u64, T> &ranges, u64 address, u64 bytes) {
    auto next = ranges.lower_bound(address);
    return holding(ranges, address) || (next != ranges.end() && next->first - address < bytes);
}

Shared create(int device, u64 bytes, int handle_types) {
    int file = memfd_create("mock-cuda", MFD_CLOEXEC);
    require(file >= 0 && ftruncate(file, HEADER_BYTES + bytes) == 0, "the host has room");
    auto memory = std::make_shared<Memory>(file);
    new (memory->header) Memory::Header{bytes, device, handle_types, false};
    return memory;
}

u64 inode_of(int file) {
    struct stat status;
    return fstat(file, &status) == 0 ? status.st_ino : 0;
}

Handle handle_of(const Shared &memory) {
    return {(u64)getpid(), (u64)memory->file, inode_of(memory->file), {}};
}

Shared open_handle(const Handle &handle) {
    auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.descriptor);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) return nullptr;
    if (inode_of(file) == handle.inode) return std::make_shared<Memory>(file);
    close(file);
    return nullptr;
}

// First fit, so that freed addresses come back at once. The gaps catch overruns.
Status reserve(u64 *address, u64 bytes) {
    if (bytes > ARENA_BYTES) return OUT_OF_MEMORY;
    u64 start = round_up(driver.arena), room = round_up(bytes) + GRANULE;
    for (auto &[taken, range] : driver.reserved) {
        if (start + room <= taken) break;
        start = taken + round_up(range.bytes) + GRANULE;
    }
    if (start + room > driver.arena + ARENA_BYTES) return OUT_OF_MEMORY;
    driver.reserved[*address = start] = {bytes};
    return OK;
}

void map(u64 address, Mapping mapping) {
    void *bytes = mmap((void *)(address + ARENA_BYTES), mapping.bytes, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_FIXED, mapping.memory->file, HEADER_BYTES);
    require(bytes != MAP_FAILED, "the host has room");
    driver.mapped[address] = mapping;
}

void unmap(u64 address) {
    mmap((void *)(address + ARENA_BYTES), driver.mapped.at(address).bytes, PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    driver.mapped.erase(address);
}

Status place(u64 *address, Shared memory, Kind kind) {
    Status status = reserve(address, memory->header->bytes);
    if (status == OK) map(*address, {memory->header->bytes, memory, kind, 1u << current()});
    return status;
}

Mapping &mapping_at(u64 address, Kind kind) {
    auto found = driver.mapped.find(address);
    require(found != driver.mapped.end() && found->second.kind == kind,
            "the address starts a live allocation of the call's kind");
    return found->second;
}

enum class By { Kernel, Engine };

// Where the host finds a range that `device` accesses.
char *reach(int device, u64 address, u64 bytes, By by) {
    if (address - driver.arena >= ARENA_BYTES) {
        auto *locked = holding(driver.page_locked, address);
        bool is_locked = locked && address + bytes <= locked->first + locked->second.bytes;
        bool is_pageable = !overlaps(driver.page_locked, address, bytes);
        require(is_locked || (is_pageable && by == By::Engine), "host memory is in one page-locked range");
        return (char *)address;
    }
    for (u64 at = address; at < address + bytes;) {
        auto *found = holding(driver.mapped, at);
        require(found, "a copy stays within live GPU memory");
        auto &[start, mapping] = *found;
        unsigned peers = mapping.kind == Kind::Plain ? driver.contexts[device].peers : 0;
        require(mapping.devices_with_access & (1u << device | peers), "the GPU has been given access");
        require(!mapping.memory->header->is_freed, "imported memory is not used once it is freed");
        at = start + mapping.bytes;
    }
    return (char *)(address + ARENA_BYTES);
}

void copy(int device, u64 from, u64 to, u64 bytes, By by) {
    memmove(reach(device, to, bytes, by), reach(device, from, bytes, by), bytes);
}

// What `copy_runs` in kernels.cu does. A GPU keeps no order among the runs, so this goes backwards.
void copy_runs(int device, u64 list, unsigned count) {
    struct Run { u64 from, to, length; };
    auto *runs = (const Run *)reach(device, list, count * sizeof(Run), By::Kernel);
    while (count--) {
        require(runs[count].length >> 32 == 0, "a run is shorter than 4 GiB");
        copy(device, runs[count].from, runs[count].to, runs[count].length, By::Kernel);
    }
}

// Handles up to 2 name the current context's default stream, which is kept under its device's number.
std::shared_ptr<Stream> stream_of(u64 handle) {
    auto found = driver.streams.find(handle <= 2 ? current() : handle);
    require(found != driver.streams.end(), "the stream is live");
    return found->second;
}

Status enqueue(u64 handle, std::function<void()> run, std::chrono::nanoseconds takes = {}) {
    auto stream = stream_of(handle);
    require(stream->device == current(), "the stream belongs to the current context");
    auto start = stream->queue.empty() ? Clock::now() : std::max(Clock::now(), stream->queue.back().due);
    stream->queue.push_back({start + takes, run});
    return OK;
}

void run_due(Stream &stream) {
    for (; !stream.queue.empty() && stream.queue.front().due <= Clock::now(); stream.queue.pop_front())
        stream.queue.front().run();
}

Status finish(Call &call, std::shared_ptr<Stream> stream) {
    if (stream->queue.empty()) return OK;
    auto due = stream->queue.back().due;
    call.unlock();
    std::this_thread::sleep_until(due);
    call.lock();
    run_due(*stream);
    return OK;
}

Status finish_all(CallInContext &call) {
    for (auto &[handle, stream] : std::map(driver.streams))
        if (stream->device == call.device) finish(call, stream);
    return OK;
}

template <typename T, typename V>
Status answer(T *out, V value) { return *out = value, OK; }

}  // namespace

extern "C" {

// Not the driver's: how many calls this thread has made.
u64 mock_cuda_calls() { return calls; }

// Devices and contexts

Status cuInit(unsigned) {
    Call call;
    if (driver.arena) return OK;
    void *arena = mmap(nullptr, 2 * ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (arena == MAP_FAILED) return OUT_OF_MEMORY;
    for (int device = 0; device < DEVICES; device++) driver.streams[device].reset(new Stream{device, {}});
    return answer(&driver.arena, (u64)arena);
}

Status cuGetErrorString(Status, const char **text) { return answer(text, "refused by the mock"); }
Status cuThreadExchangeStreamCaptureMode(int *mode) { return std::swap(*mode, capture_mode), OK; }
Status cuDeviceGetName(char *name, int room, int) { return snprintf(name, room, "Mock GPU"), OK; }
Status cuDeviceGetUuid_v2(char *uuid, int device) { return memset(uuid, 1 + device, 16), OK; }
Status cuDeviceTotalMem_v2(u64 *bytes, int) { return answer(bytes, ARENA_BYTES); }
Status cuMemGetInfo_v2(u64 *free, u64 *total) { return answer(free, *total = ARENA_BYTES); }
Status cuDeviceCanAccessPeer(int *able, int from, int to) { return answer(able, from != to); }
Status cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, answer(greatest, -5); }

Status cuDeviceGetCount(int *count) {
    Call call;
    return driver.arena ? answer(count, DEVICES) : NOT_INITIALIZED;
}

Status cuDeviceGetAttribute(int *value, int attribute, int) {
    return answer(value, attribute == MULTIPROCESSORS ? 132 : attribute == HAS_DESCRIPTORS);
}

Status cuDevicePrimaryCtxRetain(Context **context, int device) {
    Call call;
    require(driver.arena && device >= 0 && device < DEVICES, "the device exists");
    driver.contexts[device].is_retained = true;
    return answer(context, &driver.contexts[device]);
}

Status cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    Call call;
    return *flags = 0, answer(is_active, driver.contexts[device].is_retained);
}

Status cuCtxPushCurrent_v2(Context *context) {
    Call call;
    require(context && context->is_retained && context_depth < 16, "the context is retained");
    return answer(&context_stack[context_depth++], context - driver.contexts);
}

Status cuCtxPopCurrent_v2(Context **context) {
    CallInContext call;
    return context_depth--, answer(context, &driver.contexts[call.device]);
}

Status cuCtxGetCurrent(Context **context) {
    return answer(context, context_depth ? &driver.contexts[current()] : nullptr);
}

Status cuCtxEnablePeerAccess(Context *peer, unsigned) {
    CallInContext call;
    unsigned &peers = driver.contexts[call.device].peers, bit = 1u << (peer - driver.contexts);
    if (peer == &driver.contexts[call.device]) return INVALID_CONTEXT;
    return peers & bit ? PEER_ACCESS_ALREADY_ENABLED : answer(&peers, peers | bit);
}

Status cuCtxSynchronize() {
    CallInContext call;
    return finish_all(call);
}

// Plain memory and IPC

Status cuMemAlloc_v2(u64 *address, u64 bytes) {
    CallInContext call;
    return place(address, create(call.device, bytes, 0), Kind::Plain);
}

Status cuMemAllocAsync(u64 *address, u64 bytes, u64) {
    CallInContext call;
    return place(address, create(call.device, bytes, 0), Kind::Pool);
}

Status cuMemFree_v2(u64 address) {
    CallInContext call;
    finish_all(call);
    mapping_at(address, Kind::Plain).memory->header->is_freed = true;
    return unmap(address), driver.reserved.erase(address), OK;
}

Status cuMemGetAddressRange_v2(u64 *start, u64 *bytes, u64 address) {
    CallInContext call;
    auto *found = holding(driver.mapped, address);
    return found ? (*start = found->first, answer(bytes, found->second.bytes)) : INVALID_VALUE;
}

// It is only asked whether IPC can export the memory.
Status cuPointerGetAttribute(int *can_export, int, u64 address) {
    Call call;
    auto *found = holding(driver.mapped, address);
    return found ? answer(can_export, found->second.kind == Kind::Plain) : INVALID_VALUE;
}

Status cuPointerGetAttributes(unsigned count, int *attributes, void **answers, u64 address) {
    Call call;
    auto *found = holding(driver.mapped, address);
    auto *range = holding(driver.reserved, address);
    for (unsigned at = 0; found && at < count; at++) {
        switch (attributes[at]) {
        case MEMORY_TYPE: *(unsigned *)answers[at] = 2; break;
        case ORDINAL: *(int *)answers[at] = found->second.memory->header->device; break;
        case RANGE_START: *(u64 *)answers[at] = range->first; break;
        case RANGE_SIZE: *(u64 *)answers[at] = range->second.bytes; break;
        default: return NOT_SUPPORTED;
        }
    }
    return OK;
}

Status cuIpcGetMemHandle(Handle *handle, u64 address) {
    CallInContext call;
    auto *found = holding(driver.mapped, address);
    if (!found || found->first != address || found->second.kind != Kind::Plain) return INVALID_VALUE;
    return answer(handle, handle_of(found->second.memory));
}

Status cuIpcOpenMemHandle_v2(u64 *address, Handle handle, unsigned enables_peer_access) {
    CallInContext call;
    if (handle.process == (u64)getpid()) return INVALID_CONTEXT;
    auto memory = open_handle(handle);
    if (!memory) return INVALID_HANDLE;
    require(memory->header->device == call.device || enables_peer_access, "the GPU has been given access");
    for (auto &[start, known] : driver.mapped) {
        bool is_ours = known.kind == Kind::Imported && known.devices_with_access == 1u << call.device;
        if (is_ours && inode_of(known.memory->file) == handle.inode) return known.opened++, answer(address, start);
    }
    return place(address, memory, Kind::Imported);
}

Status cuIpcCloseMemHandle(u64 address) {
    CallInContext call;
    if (--mapping_at(address, Kind::Imported).opened == 0) unmap(address), driver.reserved.erase(address);
    return OK;
}

// VMM. An allocation handle points to a reference of its own.

Status cuMemGetAllocationGranularity(u64 *bytes, const Properties *, int) { return answer(bytes, GRANULE); }
Status cuMemRelease(Shared *memory) { return delete memory, OK; }

Status cuMemCreate(Shared **memory, u64 bytes, const Properties *wanted, u64) {
    if (bytes % GRANULE) return INVALID_VALUE;
    return answer(memory, new Shared(create(wanted->location.device, bytes, wanted->handle_types)));
}

Status cuMemRetainAllocationHandle(Shared **memory, u64 address) {
    Call call;
    auto *found = holding(driver.mapped, address);
    if (!found || found->second.kind != Kind::Vmm) return INVALID_VALUE;
    return answer(memory, new Shared(found->second.memory));
}

Status cuMemGetAllocationPropertiesFromHandle(Properties *properties, Shared *memory) {
    return answer(properties, Properties{1, (*memory)->header->handle_types, {1, (*memory)->header->device}});
}

Status cuMemExportToShareableHandle(void *out, Shared *memory, int type, u64) {
    if (!((*memory)->header->handle_types & type)) return INVALID_VALUE;
    if (type == FABRIC) return answer((Handle *)out, handle_of(*memory));
    return (*(int *)out = fcntl((*memory)->file, F_DUPFD_CLOEXEC, 0)) < 0 ? OUT_OF_MEMORY : OK;
}

Status cuMemImportFromShareableHandle(Shared **memory, void *handle, int type) {
    Shared found = type == FABRIC ? open_handle(*(Handle *)handle)
                                  : std::make_shared<Memory>(fcntl((int)(intptr_t)handle, F_DUPFD_CLOEXEC, 0));
    return found ? answer(memory, new Shared(found)) : INVALID_HANDLE;
}

Status cuMemAddressReserve(u64 *address, u64 bytes, u64, u64, u64) {
    Call call;
    return bytes == 0 || bytes % GRANULE ? INVALID_VALUE : reserve(address, bytes);
}

Status cuMemAddressFree(u64 address, u64 bytes) {
    Call call;
    auto *range = holding(driver.reserved, address);
    require(range && range->first == address && range->second.bytes == bytes, "a reservation is freed whole");
    require(!overlaps(driver.mapped, address, bytes), "a reservation is empty when it is freed");
    return driver.reserved.erase(address), OK;
}

Status cuMemMap(u64 address, u64 bytes, u64 offset, Shared *memory, u64) {
    Call call;
    auto *range = holding(driver.reserved, address);
    if (!range || bytes > range->first + range->second.bytes - address) return INVALID_VALUE;
    if (offset || bytes != (*memory)->header->bytes || overlaps(driver.mapped, address, bytes)) return INVALID_VALUE;
    return map(address, {bytes, *memory, Kind::Vmm, 0}), OK;
}

Status cuMemSetAccess(u64 address, u64 bytes, const Access *access, u64) {
    Call call;
    for (u64 at = address; at < address + bytes; at += driver.mapped[at].bytes)
        mapping_at(at, Kind::Vmm).devices_with_access |= 1u << access->location.device;
    return OK;
}

Status cuMemUnmap(u64 address, u64 bytes) {
    Call call;
    require(mapping_at(address, Kind::Vmm).bytes == bytes, "a mapping is unmapped whole");
    return unmap(address), OK;
}

// Page-locked memory

Status cuMemHostRegister_v2(u64 address, u64 bytes, unsigned) {
    CallInContext call;
    require(!overlaps(driver.page_locked, address, bytes), "memory is registered once, and not unmapped before");
    return driver.page_locked[address] = {bytes}, OK;
}

Status cuMemHostUnregister(u64 address) {
    CallInContext call;
    return require(driver.page_locked.erase(address), "the memory is registered"), OK;
}

Status cuMemHostGetDevicePointer_v2(u64 *seen_at, u64 address, unsigned) {
    CallInContext call;
    return holding(driver.page_locked, address) ? answer(seen_at, address) : INVALID_VALUE;
}

Status cuMemHostAlloc(void **start, u64 bytes, unsigned flags) {
    *start = aligned_alloc(GRANULE, round_up(bytes));
    return *start ? cuMemHostRegister_v2((u64)*start, bytes, flags) : OUT_OF_MEMORY;
}

Status cuMemFreeHost(void *start) { return cuCtxSynchronize(), cuMemHostUnregister((u64)start), free(start), OK; }

// Streams, events and kernels

Status cuStreamCreate(u64 *handle, unsigned) {
    CallInContext call;
    driver.streams[*handle = ++driver.last_stream].reset(new Stream{call.device, {}});
    return OK;
}

Status cuStreamCreateWithPriority(u64 *handle, unsigned flags, int) { return cuStreamCreate(handle, flags); }
Status cuStreamIsCapturing(u64, int *capture) { return answer(capture, 0); }

Status cuStreamGetCtx(u64 handle, Context **context) {
    Call call;
    return answer(context, &driver.contexts[stream_of(handle)->device]);
}

Status cuStreamSynchronize(u64 handle) {
    Call call;
    return finish(call, stream_of(handle));
}

Status cuStreamDestroy_v2(u64 handle) {
    Call call;
    return finish(call, stream_of(handle)), driver.streams.erase(handle), OK;
}

Status cuEventCreate(Event **event, unsigned) {
    CallInContext call;
    return answer(event, new Event{call.device, nullptr, nullptr});
}

Status cuEventDestroy_v2(Event *event) { return delete event, OK; }

Status cuEventRecord(Event *event, u64 stream) {
    CallInContext call;
    require(event->device == call.device, "the event belongs to the current context");
    event->stream = stream_of(stream);
    auto is_reached = event->is_reached = std::make_shared<bool>();
    return enqueue(stream, [is_reached] { *is_reached = true; });
}

Status cuEventQuery(Event *event) {
    Call call;
    if (!event->stream) return OK;
    run_due(*event->stream);
    return *event->is_reached ? OK : NOT_READY;
}

Status cuMemcpyAsync(u64 to, u64 from, u64 bytes, u64 stream) {
    CallInContext call;
    return enqueue(stream, [=, device = call.device] { copy(device, from, to, bytes, By::Engine); });
}

Status cuMemsetD8Async(u64 to, unsigned char byte, u64 bytes, u64 stream) {
    CallInContext call;
    return enqueue(stream, [=, device = call.device] { memset(reach(device, to, bytes, By::Kernel), byte, bytes); });
}

Status cuModuleLoadData(const void **module, const void *) { return answer(module, &driver.contexts[current()]); }

Status cuModuleGetFunction(Kernel **kernel, Context *module, const char *name) {
    return answer(kernel, new Kernel{int(module - driver.contexts), name});
}

Status cuLaunchKernel(Kernel *kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                      unsigned, u64 stream, void **arguments, void **) {
    CallInContext call;
    require(kernel->device == call.device, "the kernel belongs to the current context");
    u64 first = *(u64 *)arguments[0];
    if (kernel->name == "delay") return enqueue(stream, [] {}, std::chrono::nanoseconds(first));
    if (kernel->name != "copy_runs") return NOT_SUPPORTED;
    unsigned count = *(unsigned *)arguments[1], team = *(unsigned *)arguments[2];
    require(blocks > 0 && threads <= 512 && team > 0 && team % 32 == 0 && threads % team == 0,
            "teams are whole warps that divide a block");
    return enqueue(stream, [=, device = call.device] { copy_runs(device, first, count); });
}

}  // extern "C"
