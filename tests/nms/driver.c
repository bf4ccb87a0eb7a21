/* Runs the kernel on the cases on standard input, outside Python, and prints a line of indices for each.
 *
 * Each case is run with its first allocation failing, then its second, and so on until none fails.
 */
#include <stdio.h>
#include <stdlib.h>

static int allocations_before_failure, blocks_in_use;

static void *failing_malloc(size_t size) {
    if (allocations_before_failure-- == 0) return NULL;
    blocks_in_use++;
    return malloc(size);
}

static void counting_free(void *block) {
    blocks_in_use -= block != NULL;
    free(block);
}

#define malloc failing_malloc
#define free counting_free
#pragma GCC poison calloc realloc
#include "kernel.c"
#undef malloc
#undef free

static void require(int condition, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "%s\n", complaint);
    exit(1);
}

/* In a block of exactly that size, so that ASan sees a read past its end. */
static void *read_array(size_t count, size_t size) {
    void *array = malloc(count * size);
    require(fread(array, size, count, stdin) == count, "the input ends early");
    return array;
}

int main(void) {
    struct {
        double threshold;
        int64_t count, is_double, has_classes;
    } header;
    puts(nms_simd);
    while (fread(&header, sizeof header, 1, stdin)) {
        int32_t count = (int32_t)header.count, kept_count;
        void *boxes = read_array(count, header.is_double ? 32 : 16);
        double *scores = read_array(count, 8);
        int64_t *classes = header.has_classes ? read_array(count, 8) : NULL, *kept = malloc(8 * count);
        int failures = 0;
        do {
            allocations_before_failure = failures++;
            kept_count = nms_keep(boxes, header.is_double, scores, classes, count, header.threshold, kept);
            require((kept_count == -1) == (allocations_before_failure < 0), "a failure went unreported");
            require(blocks_in_use == 0, "memory leaked");
        } while (kept_count == -1);
        require(count == 0 || failures > 1, "no allocation was made to fail");
        for (int32_t i = 0; i < kept_count; i++) printf("%lld ", (long long)kept[i]);
        puts("");
        free(boxes), free(scores), free(classes), free(kept);
    }
    return 0;
}
