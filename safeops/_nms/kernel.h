/* Greedy non-maximum suppression, with the results of torchvision's CPU kernel. Knows nothing of Python. */
#include <stdint.h>

/* Leaves room in an int32_t for padding. */
#define NMS_MAX_BOXES (INT32_MAX - 16)

/* The vector instructions that the kernel was compiled for. */
extern const char nms_simd[];

/* Writes the indices of the kept boxes to `kept`, by descending score, and returns how many there are,
 * or -1 if memory ran out.
 *
 * `boxes` holds `count` rows of x1, y1, x2, y2, as doubles if `is_double` and as floats otherwise.
 * `classes` may be NULL. `threshold` must not be negative. `kept` has room for `count` indices.
 */
int32_t nms_keep(const void *boxes, int is_double, const double *scores, const int64_t *classes,
                 int32_t count, double threshold, int64_t *kept);
