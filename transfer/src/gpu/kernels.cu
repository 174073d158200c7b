// The kernels behind kernels.ptx. Run scripts/make-ptx after changing them.

typedef unsigned long long u64;

// `Run` in sys/memcpy.rs.
struct Run {
    u64 from, to, length;
};

// Copies `count` words, with this thread as number `rank` of the `team` that shares them. The loads
// and stores are marked as streaming, to spare the cache of whatever else runs on the GPU.
template <typename Word>
__device__ __forceinline__ void copy_words(u64 from, u64 to, unsigned count, unsigned rank, unsigned team) {
    const Word *source = (const Word *)from;
    Word *target = (Word *)to;
    unsigned at = rank;
    // Four loads in flight hide the latency of PCIe.
    for (; at + 3 * team < count; at += 4 * team) {
        Word a = __ldcs(source + at), b = __ldcs(source + at + team);
        Word c = __ldcs(source + at + 2 * team), d = __ldcs(source + at + 3 * team);
        __stcs(target + at, a);
        __stcs(target + at + team, b);
        __stcs(target + at + 2 * team, c);
        __stcs(target + at + 3 * team, d);
    }
#pragma unroll 1
    for (; at < count; at += team) __stcs(target + at, __ldcs(source + at));
}

// Copies a run whose two ends are equally far from a word boundary.
template <typename Word>
__device__ __forceinline__ void copy_run(Run run, unsigned rank, unsigned team) {
    unsigned length = (unsigned)run.length;
    unsigned head = min(length, (unsigned)(-run.to % sizeof(Word)));
    unsigned words = (length - head) / sizeof(Word);
    unsigned tail = head + words * sizeof(Word);
    if (rank < head) ((char *)run.to)[rank] = ((const char *)run.from)[rank];
    if (tail + rank < length) ((char *)run.to)[tail + rank] = ((const char *)run.from)[tail + rank];
    copy_words<Word>(run.from + head, run.to + head, words, rank, team);
}

// Copies each of `runs`, all shorter than 4 GiB, with a `team` of threads: whole warps that divide a block.
extern "C" __global__ void __launch_bounds__(512) copy_runs(const Run *runs, unsigned count, unsigned team) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned rank = thread % team, teams = gridDim.x * blockDim.x / team;
    for (unsigned index = thread / team; index < count; index += teams) {
        Run run = runs[index];
        u64 skew = run.from ^ run.to;
        if (skew % 16 == 0) {
            copy_run<uint4>(run, rank, team);
        } else if (skew % 4 == 0) {
            copy_run<unsigned>(run, rank, team);
        } else {
            copy_run<unsigned char>(run, rank, team);
        }
    }
}

// Keeps its stream busy.
extern "C" __global__ void delay(u64 nanoseconds) {
    u64 start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - start < nanoseconds);
}
