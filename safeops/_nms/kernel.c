/* Sorts the boxes by score, splits them by class, and hands each class to suppress.h. */
#include "kernel.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* To agree with torchvision at the threshold, every operation must round as written. A build that cannot
 * promise that fails, which leaves the NumPy path in use. setup.py turns fused multiply-add off. */
#if defined(__FAST_MATH__) || defined(_M_FP_FAST) || FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2
#error "the NMS kernel needs strict IEEE arithmetic"
#endif
#ifdef _MSC_VER
#pragma fp_contract(off)
#endif

#include "grid.h"
#include "simd.h"

const char nms_simd[] = SIMD_NAME;

enum { AREA = 4, COLUMNS = 5, MAX_LANES = 4, MAX_DIGIT_BITS = 10 };

typedef struct {
    uint64_t key;
    int32_t index;
} Entry;

typedef struct {
    const void *boxes;
    Entry *entries, *spare; /* what is being sorted, and room to do so */
    char *dropped;          /* by box index */
    /* The rest describes one class at a time. */
    int32_t *ranked; /* box indices, best first */
    int32_t *slots;  /* where each of those stands in the columns */
    int32_t *starts; /* the first slot of each cell */
    void *columns;   /* x1, y1, x2, y2 and area; the area of a suppressed box is NaN */
} Work;

/* The length of a column: a whole number of vectors, with at least one to spare. */
static inline size_t padded(int32_t count) { return ((size_t)count / MAX_LANES + 2) * MAX_LANES; }

#define REAL float
#define REAL_MIN FLT_MIN
#include "suppress.h"
#undef REAL
#undef REAL_MIN
#define REAL double
#define REAL_MIN DBL_MIN
#include "suppress.h"

/* Ascending keys are descending scores, with NaN first and the two zeros equal. */
static inline uint64_t key_of(double score) {
    const uint64_t sign = (uint64_t)1 << 63;
    uint64_t bits;
    memcpy(&bits, &score, sizeof bits);
    return isnan(score) ? 0 : bits & sign ? bits : sign - bits;
}

/* The fewest passes that cover the varying bits, with digits no wider than those passes need. Each value of
 * a digit costs about what an entry does, so wide digits pay only for many entries. */
static int digit_bits(uint64_t varying, int32_t count) {
    int widest = count < 1 << (MAX_DIGIT_BITS - 1) ? 8 : MAX_DIGIT_BITS, span = 0;
    while (!(varying & 1)) varying >>= 1;
    for (; varying; varying >>= 1) span++;
    int passes = (span + widest - 1) / widest;
    return (span + passes - 1) / passes;
}

/* A stable radix sort. It skips the bits that all keys share: half of a float's, and most of a class id's. */
static void sort_entries(Work *work, int32_t count) {
    uint64_t varying = 0;
    for (int32_t i = 0; i < count; i++) varying |= work->entries[i].key ^ work->entries[0].key;
    if (!varying) return;
    const int bits = digit_bits(varying, count);
    const uint64_t mask = ((uint64_t)1 << bits) - 1;
    for (int shift = 0; shift < 64 && varying >> shift; shift += bits) {
        while (!(varying >> shift & 1)) shift++;
        Entry *from = work->entries, *to = work->spare;
        int32_t next[1 << MAX_DIGIT_BITS];
        memset(next, 0, sizeof *next << bits);
        for (int32_t i = 0; i < count; i++) next[from[i].key >> shift & mask]++;
        for (int32_t digit = 0, total = 0; digit < 1 << bits; digit++) {
            int32_t size = next[digit];
            next[digit] = total;
            total += size;
        }
        for (int32_t i = 0; i < count; i++) to[next[from[i].key >> shift & mask]++] = from[i];
        work->entries = to, work->spare = from;
    }
}

/* torchvision compares a float IoU with a double threshold; this float compares the same way. */
static float round_down(double threshold) {
    float nearest = (float)threshold;
    return nearest > threshold ? nextafterf(nearest, 0) : nearest;
}

static void suppress_by_class(Work *work, int is_double, const int64_t *classes, int32_t count,
                              double threshold) {
    if (classes) {
        for (int32_t i = 0; i < count; i++) work->entries[i].key = (uint64_t)classes[work->entries[i].index];
        sort_entries(work, count);
    }
    const Entry *entries = work->entries;
    for (int32_t start = 0, stop = 0; start < count; start = stop) {
        if (!classes) stop = count;
        while (stop < count && entries[stop].key == entries[start].key) stop++;
        if (is_double)
            suppress_double(work, entries + start, stop - start, threshold);
        else
            suppress_float(work, entries + start, stop - start, round_down(threshold));
    }
}

static void *allocate(size_t count, size_t size) {
    return count <= SIZE_MAX / size ? malloc(count * size) : NULL;
}

int32_t nms_keep(const void *boxes, int is_double, const double *scores, const int64_t *classes,
                 int32_t count, double threshold, int64_t *kept) {
    if (count < 1) return 0;
    Work work = {
        .boxes = boxes,
        .entries = allocate(count, sizeof(Entry)),
        .spare = allocate(count, sizeof(Entry)),
        .dropped = allocate(count, 1),
        .ranked = allocate(count, sizeof(int32_t)),
        .slots = allocate(count, sizeof(int32_t)),
        .starts = allocate((size_t)count + 1, sizeof(int32_t)), /* A grid has fewer cells than boxes. */
        .columns = allocate(padded(count), COLUMNS * (is_double ? sizeof(double) : sizeof(float))),
    };
    int32_t kept_count = -1;
    if (work.entries && work.spare && work.dropped && work.ranked && work.slots && work.starts &&
        work.columns) {
        for (int32_t i = 0; i < count; i++) work.entries[i] = (Entry){key_of(scores[i]), i};
        sort_entries(&work, count);
        for (int32_t i = 0; i < count; i++) kept[i] = work.entries[i].index;

        memset(work.dropped, 0, count);
        if (threshold < 1) /* No IoU is above 1, or above NaN. */
            suppress_by_class(&work, is_double, classes, count, threshold);

        kept_count = 0;
        for (int32_t i = 0; i < count; i++) {
            int64_t index = kept[kept_count] = kept[i];
            kept_count += !work.dropped[index];
        }
    }
    free(work.entries);
    free(work.spare);
    free(work.dropped);
    free(work.ranked);
    free(work.slots);
    free(work.starts);
    free(work.columns);
    return kept_count;
}
