/* A grid over the boxes' centres. It only narrows the search: any grid gives the same result. */

#define MIN_BOXES_FOR_GRID 256
#define SAMPLE_SIZE 32

typedef struct {
    int32_t cells;
    double origin, scale;
    double longest; /* side of any box */
} Axis;

/* Never decreases as `position` grows, whatever the axis; positions outside the grid go to its border. */
static inline int32_t cell_at(const Axis *axis, double position) {
    double cell = (position - axis->origin) * axis->scale, last = axis->cells - 1;
    cell = cell > 0 ? cell : 0;
    return (int32_t)(cell < last ? cell : last);
}

static inline double centre_of(double low, double high) { return 0.5 * low + 0.5 * high; }

/* Spreads the cells over a sample of centres. Its extremes are left out, since one stray box would
 * otherwise squeeze all the others into one cell. */
static void fit_axis(Axis *axis, int32_t cells, double *sample) {
    for (int i = 1; i < SAMPLE_SIZE; i++) {
        double value = sample[i];
        int j = i;
        for (; j > 0 && sample[j - 1] > value; j--) sample[j] = sample[j - 1];
        sample[j] = value;
    }
    double low = sample[2], span = sample[SAMPLE_SIZE - 3] - low;
    axis->cells = span > 0 ? cells : 1;
    axis->origin = low - span / 4;
    axis->scale = span > 0 ? cells / (1.5 * span) : 0;
}

/* How far apart the centres of two boxes can be, in sides of either, if their IoU exceeds `threshold`.
 *
 * An IoU is at most that of the boxes' shadows on one axis. At a given IoU t, a shadow's centre is farthest
 * from another's when it covers that one, is 1/t as long, and shares an end with it.
 */
static double reach_at(double threshold) {
    double t = threshold - 1e-5; /* A computed IoU can exceed the true one by rounding errors. */
    return t > 0 ? (1 - t) / (2 * t) : INFINITY;
}

typedef struct {
    int32_t first, last;
} Cells;

/* The cells that can hold the centre of a box suppressed by one that stretches from `low` to `high`. */
static inline Cells cells_near(const Axis *axis, double low, double high, double reach) {
    double centre = centre_of(low, high), side = high - low;
    double similar = side * reach, touching = centre_of(side, axis->longest);
    double distance = similar < touching ? similar : touching;
    distance += 1e-6 * distance + 4 * DBL_EPSILON * fabs(centre) + DBL_MIN; /* for rounding errors */
    return (Cells){cell_at(axis, centre - distance), cell_at(axis, centre + distance)};
}
