/* The vector operations that the kernel needs, on the instructions that every CPU of a family has.
 *
 * V(add) is the addition of a VECTOR of REALs. LANES, the length of a VECTOR, is a power of two.
 * V(poison)(x, a, b) is x, with NaN in the lanes where a > b. V(min) and V(max) may do anything with NaN.
 */
#define JOIN_(a, b) a##_##b
#define JOIN(a, b) JOIN_(a, b)
#define TYPED(name) JOIN(name, REAL)
#define V(operation) JOIN(v_##operation, REAL)
#define VECTOR TYPED(vector)
#define LANES ((int)(sizeof(VECTOR) / sizeof(REAL)))

#if !defined(NMS_NO_SIMD) && (defined(__SSE2__) || (defined(_M_X64) && !defined(_M_ARM64EC)))
#include <emmintrin.h>
#define SIMD_NAME "SSE2"
typedef __m128 vector_float;
typedef __m128d vector_double;
#define FLOAT_CODE ps
#define DOUBLE_CODE pd
#define LOAD(code, p) _mm_loadu_##code(p)
#define STORE(code, p, x) _mm_storeu_##code(p, x)
#define REPEAT(code, x) _mm_set1_##code(x)
#define APPLY(code, operation, a, b) _mm_##operation##_##code(a, b)
#define POISON(code, x, a, b) _mm_or_##code(x, _mm_cmpgt_##code(a, b))

#elif !defined(NMS_NO_SIMD) && (defined(__aarch64__) || defined(_M_ARM64))
#include <arm_neon.h>
#define SIMD_NAME "NEON"
typedef float32x4_t vector_float;
typedef float64x2_t vector_double;
#define FLOAT_CODE f32
#define DOUBLE_CODE f64
#define LOAD(code, p) vld1q_##code(p)
#define STORE(code, p, x) vst1q_##code(p, x)
#define REPEAT(code, x) vdupq_n_##code(x)
#define APPLY(code, operation, a, b) v##operation##q_##code(a, b)
#define POISON(code, x, a, b) vbslq_##code(vcgtq_##code(a, b), vdupq_n_##code(NAN), x)

#else
#define SIMD_NAME "no SIMD"
typedef float vector_float;
typedef double vector_double;
#define LOAD(code, p) (*(p))
#define STORE(code, p, x) (*(p) = (x))
#define REPEAT(code, x) (x)
#define APPLY(code, operation, a, b) SCALAR_##operation(a, b)
#define POISON(code, x, a, b) ((a) > (b) ? NAN : (x))
#define SCALAR_add(a, b) ((a) + (b))
#define SCALAR_sub(a, b) ((a) - (b))
#define SCALAR_mul(a, b) ((a) * (b))
#define SCALAR_div(a, b) ((a) / (b))
#define SCALAR_min(a, b) ((a) < (b) ? (a) : (b))
#define SCALAR_max(a, b) ((a) > (b) ? (a) : (b))
#endif

#define DEFINE_BINARY(real, code, operation)                                              \
    static inline vector_##real v_##operation##_##real(vector_##real a, vector_##real b) { \
        return APPLY(code, operation, a, b);                                              \
    }

#define DEFINE_OPERATIONS(real, code)                                                                 \
    static inline vector_##real v_load_##real(const real *p) { return LOAD(code, p); }                \
    static inline void v_store_##real(real *p, vector_##real x) { STORE(code, p, x); }                \
    static inline vector_##real v_repeat_##real(real x) { return REPEAT(code, x); }                   \
    static inline vector_##real v_poison_##real(vector_##real x, vector_##real a, vector_##real b) {  \
        return POISON(code, x, a, b);                                                                 \
    }                                                                                                 \
    DEFINE_BINARY(real, code, add)                                                                    \
    DEFINE_BINARY(real, code, sub)                                                                    \
    DEFINE_BINARY(real, code, mul)                                                                    \
    DEFINE_BINARY(real, code, div)                                                                    \
    DEFINE_BINARY(real, code, min)                                                                    \
    DEFINE_BINARY(real, code, max)

DEFINE_OPERATIONS(float, FLOAT_CODE)
DEFINE_OPERATIONS(double, DOUBLE_CODE)
