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

// Packed bf16. types/packed.rs has the layout. A block of 256 threads works on a page, and each
// thread on 8 numbers of either half.
#define PAGE_BYTES 8192
#define BODY_BYTES 6144
#define THREADS 256
#define TALLY_BITS 40
#define LEAST_BELOW_MEAN 9

// `Pack` and `Piece` in gpu/bf16.rs.
struct Pack {
    u64 to, size, tally;
    unsigned first_page, first_piece, pieces, max_patches;
};
struct Piece {
    u64 origin, end;
};

// `Unpack` in types/packed.rs.
struct Unpack {
    u64 bodies, entries, patches, to, offset;
    unsigned length, patch_count;
    u64 value;
};

// Copies between a page in shared memory and global memory, with the whole block.
__device__ __forceinline__ void copy_bytes(char *to, const char *from, unsigned length) {
    unsigned words = ((u64)to | (u64)from) % 16 == 0 ? length / 16 : 0;
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < words; at += THREADS) ((uint4 *)to)[at] = ((const uint4 *)from)[at];
#pragma unroll 1
    for (unsigned at = words * 16 + threadIdx.x; at < length; at += THREADS) to[at] = from[at];
}

// Of four numbers in two words, a byte each.
__device__ __forceinline__ unsigned exponents(unsigned a, unsigned b) {
    return __byte_perm(a >> 7, b >> 7, 0x6420);
}
__device__ __forceinline__ unsigned rests(unsigned a, unsigned b) {
    return __byte_perm(a, b, 0x6420) & 0x7f7f7f7f | __byte_perm(a, b, 0x7531) & 0x80808080;
}

// The reverse, for the two of the four that `pair` selects.
__device__ __forceinline__ unsigned numbers(unsigned rests, unsigned exponents, unsigned pair) {
    unsigned rest = __byte_perm(rests, 0, pair);
    return rest & 0x007f007f | (rest & 0x00800080) << 8 | __byte_perm(exponents, 0, pair) << 7;
}

// Gathers and packs one page for each block. A value's tally counts its patches and its pages.
extern "C" __global__ void __launch_bounds__(THREADS) pack_pages(Pack *packs, u64 count, const Piece *pieces) {
    __shared__ uint4 page[2 * THREADS];
    __shared__ unsigned highest, sums, patch_count;
    __shared__ u64 tally_before;
    unsigned thread = threadIdx.x, low = 0, high = (unsigned)count - 1;
    while (low < high) {
        unsigned middle = (low + high + 1) / 2;
        if (packs[middle].first_page <= blockIdx.x) low = middle; else high = middle - 1;
    }
    Pack *pack = packs + low;
    u64 size = pack->size, to = pack->to, number = blockIdx.x - pack->first_page;
    u64 pages = (size + PAGE_BYTES - 1) / PAGE_BYTES, start = number * PAGE_BYTES;
    u64 stop = min(size, start + PAGE_BYTES);
    unsigned max_patches = pack->max_patches;
    for (low = pack->first_piece, high = low + pack->pieces - 1; low < high;) {
        unsigned middle = (low + high) / 2;
        if (pieces[middle].end > start) high = middle; else low = middle + 1;
    }

    if (thread == 0) highest = 15, sums = 0, patch_count = 0;
    if (stop - start < PAGE_BYTES) {
        page[thread] = page[thread + THREADS] = make_uint4(0, 0, 0, 0);
        __syncthreads();
    }
    for (u64 at = start; at < stop; low++) {
        Piece piece = pieces[low];
        u64 end = min(piece.end, stop);
        copy_bytes((char *)page + (at - start), (const char *)(piece.origin + at), (unsigned)(end - at));
        at = end;
    }
    __syncthreads();

    uint4 a = page[thread], b = page[thread + THREADS];
    unsigned own[4] = {exponents(a.x, a.y), exponents(a.z, a.w), exponents(b.x, b.y), exponents(b.z, b.w)};
    // The base is chosen as in sys/bf16.rs. `sum` has the exponents in 20 bits, and the zeros above
    // them, which overflow only on a page that is all zeros.
    unsigned top = 0, sum = 0;
#pragma unroll
    for (unsigned at = 0; at < 16; at++) {
        unsigned exponent = own[at / 4] >> at % 4 * 8 & 255;
        top = max(top, exponent);
        sum += exponent ? exponent : 1 << 20;
    }
#pragma unroll
    for (unsigned lanes = 16; lanes > 0; lanes /= 2) {
        top = max(top, __shfl_xor_sync(~0u, top, lanes));
        sum += __shfl_xor_sync(~0u, sum, lanes);
    }
    if (thread % 32 == 0) atomicMax(&highest, top), atomicAdd(&sums, sum);
    __syncthreads();

    unsigned mean = sums % (1 << 20) / (PAGE_BYTES / 2 - (sums >> 20));
    unsigned base = min(highest - 15, max(mean, LEAST_BELOW_MEAN) - LEAST_BELOW_MEAN);
    unsigned bases = base * 0x01010101, filled = (unsigned)(stop - start + 1) / 2;
    uint2 *body = (uint2 *)(to + number * BODY_BYTES);
    body[thread] = make_uint2(rests(a.x, a.y), rests(a.z, a.w));
    body[thread + THREADS] = make_uint2(rests(b.x, b.y), rests(b.z, b.w));
    unsigned distances[4], patched = 0;
#pragma unroll
    for (unsigned at = 0; at < 4; at++) distances[at] = __vsub4(own[at], bases) & 0x0f0f0f0f;
    body[thread + 2 * THREADS] = make_uint2(distances[0] | distances[2] << 4, distances[1] | distances[3] << 4);
#pragma unroll
    for (unsigned at = 0; at < 16; at++) {
        bool is_outside = (own[at / 4] >> at % 4 * 8 & 255) - base > 15;
        patched |= (is_outside && at / 8 * 2048 + thread * 8 + at % 8 < filled) << at;
    }
    unsigned before = patched ? atomicAdd(&patch_count, __popc(patched)) : 0;
    __syncthreads();
    if (thread == 0) tally_before = atomicAdd(&pack->tally, (1ull << TALLY_BITS) + patch_count);
    __syncthreads();

    u64 first = tally_before % (1ull << TALLY_BITS), total = first + patch_count;
    if (total > max_patches) return;
    uint2 *entries = (uint2 *)(to + pages * BODY_BYTES);
    unsigned *patches = (unsigned *)(entries + pages);
    if (thread == 0) entries[number] = make_uint2((unsigned)first, patch_count | base << 16);
    for (unsigned *next = patches + first + before; patched; patched &= patched - 1) {
        unsigned at = __ffs(patched) - 1, place = at / 8 * 2048 + thread * 8 + at % 8;
        *next++ = ((const unsigned short *)page)[place] | place << 16;
    }
    // The page that is counted last zeroes the padding, which would otherwise leak earlier bytes.
    bool is_last = tally_before >> TALLY_BITS == pages - 1;
    if (is_last && thread < -(u64)(patches + total) % 64 / 4) patches[total + thread] = 0;
}

// Unpacks and scatters one run for each block, and sets the flag of a value that is damaged.
extern "C" __global__ void __launch_bounds__(THREADS) unpack_runs(const Unpack *jobs, char *damaged) {
    __shared__ uint4 page[2 * THREADS];
    __shared__ Unpack job;
    unsigned thread = threadIdx.x;
    // The list is in host memory, so it is read once for the block.
    if (thread < sizeof(Unpack) / 8) ((u64 *)&job)[thread] = ((const u64 *)(jobs + blockIdx.x))[thread];
    __syncthreads();
    u64 end = job.offset + job.length;
    for (u64 number = job.offset / PAGE_BYTES; number * PAGE_BYTES < end; number++) {
        const uint2 *body = (const uint2 *)(job.bodies + number * BODY_BYTES);
        uint2 entry = ((const uint2 *)job.entries)[number], distances = __ldcs(body + thread + 2 * THREADS);
        unsigned count = entry.y & 0xffff, bases = (entry.y >> 16 & 255) * 0x01010101;
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            uint2 rest = __ldcs(body + thread + half * THREADS);
            unsigned x = __vadd4(distances.x >> 4 * half & 0x0f0f0f0f, bases);
            unsigned y = __vadd4(distances.y >> 4 * half & 0x0f0f0f0f, bases);
            page[thread + half * THREADS] = make_uint4(
                numbers(rest.x, x, 0x4140), numbers(rest.x, x, 0x4342),
                numbers(rest.y, y, 0x4140), numbers(rest.y, y, 0x4342));
        }
        __syncthreads();
        if ((u64)entry.x + count > job.patch_count) {
            damaged[job.value] = 1;
            return;
        }
#pragma unroll 1
        for (unsigned at = thread; at < count; at += THREADS) {
            unsigned patch = ((const unsigned *)job.patches)[(u64)entry.x + at];
            if (patch >> 16 < PAGE_BYTES / 2) {
                ((unsigned short *)page)[patch >> 16] = (unsigned short)patch;
            } else {
                damaged[job.value] = 1;
            }
        }
        __syncthreads();
        u64 start = max(job.offset, number * PAGE_BYTES), stop = min(end, (number + 1) * PAGE_BYTES);
        copy_bytes((char *)(job.to + (start - job.offset)), (char *)page + start % PAGE_BYTES, (unsigned)(stop - start));
        __syncthreads();
    }
}
