/* Suppression within one class. kernel.c includes this twice, with REAL as float and as double. */

/* A box that is NaN, infinite, empty or inverted has an IoU of 0 or NaN with any other: it is always kept,
 * and suppresses nothing. */
static inline int TYPED(can_overlap)(const REAL *box) {
    REAL width = box[2] - box[0], height = box[3] - box[1];
    return width > 0 && height > 0 && width * height < INFINITY;
}

/* Poisons the area of every box in slots [start, stop) that `box` suppresses. Going beyond that range to
 * whole vectors is harmless: the slots there hold other boxes of the class, or padding. */
static inline void TYPED(strike)(REAL *const columns[COLUMNS], int32_t start, int32_t stop, const REAL *box,
                                 REAL box_area, REAL threshold) {
    const REAL *x1s = columns[0], *y1s = columns[1], *x2s = columns[2], *y2s = columns[3];
    REAL *areas = columns[AREA];
    VECTOR x1 = V(repeat)(box[0]), y1 = V(repeat)(box[1]), x2 = V(repeat)(box[2]), y2 = V(repeat)(box[3]);
    VECTOR area = V(repeat)(box_area), limit = V(repeat)(threshold), zero = V(repeat)(0);
    for (int32_t i = start & -LANES; i < stop; i += LANES) {
        VECTOR width = V(sub)(V(min)(V(load)(x2s + i), x2), V(max)(V(load)(x1s + i), x1));
        VECTOR height = V(sub)(V(min)(V(load)(y2s + i), y2), V(max)(V(load)(y1s + i), y1));
        VECTOR overlap = V(mul)(V(max)(width, zero), V(max)(height, zero));
        VECTOR other_area = V(load)(areas + i);
        VECTOR iou = V(div)(overlap, V(sub)(V(add)(area, other_area), overlap));
        V(store)(areas + i, V(poison)(other_area, iou, limit));
    }
}

static void TYPED(fit_grid)(Axis axes[2], const REAL *boxes, const int32_t *ranked, int32_t count) {
    /* Rows are few because each costs a loop; columns only set where that loop starts and stops. */
    int32_t root = (int32_t)sqrt(count), cells[2] = {2 * root, root / 4};
    for (int a = 0; a < 2; a++) {
        double sample[SAMPLE_SIZE];
        for (int i = 0; i < SAMPLE_SIZE; i++) {
            const REAL *box = boxes + 4 * (size_t)ranked[count / SAMPLE_SIZE * i];
            sample[i] = centre_of(box[a], box[a + 2]);
        }
        fit_axis(&axes[a], cells[a], sample);
    }
}

/* Lays the boxes out in `columns` by cell, row after row, so that the cells of a row are adjacent in memory.
 * Each box has one slot, whatever its size, which is what keeps memory linear. */
static void TYPED(fill_grid)(Work *work, Axis axes[2], REAL *const columns[COLUMNS], const int32_t *ranked,
                             int32_t count) {
    const REAL *boxes = work->boxes;
    int32_t *starts = work->starts, *slots = work->slots, cells = axes[0].cells * axes[1].cells;
    Axis x = axes[0], y = axes[1];
    memset(starts, 0, ((size_t)cells + 1) * sizeof *starts);
    for (int32_t i = 0; i < count; i++) {
        const REAL *box = boxes + 4 * (size_t)ranked[i];
        double width = box[2] - box[0], height = box[3] - box[1];
        x.longest = width > x.longest ? width : x.longest;
        y.longest = height > y.longest ? height : y.longest;
        slots[i] = cell_at(&y, centre_of(box[1], box[3])) * x.cells + cell_at(&x, centre_of(box[0], box[2]));
        starts[slots[i]]++;
    }
    axes[0] = x, axes[1] = y;
    for (int32_t cell = 0, total = 0; cell <= cells; cell++) starts[cell] = total += starts[cell];
    for (int32_t i = 0; i < count; i++) {
        const REAL *box = boxes + 4 * (size_t)ranked[i];
        int32_t slot = slots[i] = --starts[slots[i]];
        for (int c = 0; c < 4; c++) columns[c][slot] = box[c];
        columns[AREA][slot] = (box[2] - box[0]) * (box[3] - box[1]);
    }
    for (int c = 0; c < COLUMNS; c++)
        for (int lane = 0; lane < LANES; lane++) columns[c][count + lane] = NAN;
}

/* Sets work->dropped for the suppressed boxes among `members`, which are given best first. */
static void TYPED(suppress)(Work *work, const Entry *members, int32_t member_count, REAL threshold) {
    const REAL *boxes = work->boxes;
    int32_t *ranked = work->ranked, count = 0;
    for (int32_t i = 0; i < member_count; i++)
        if (TYPED(can_overlap)(boxes + 4 * (size_t)members[i].index)) ranked[count++] = members[i].index;
    if (count < 2) return;

    Axis axes[2] = {{1, 0, 0, 0}, {1, 0, 0, 0}};
    if (count >= MIN_BOXES_FOR_GRID) TYPED(fit_grid)(axes, boxes, ranked, count);
    REAL *columns[COLUMNS];
    for (int c = 0; c < COLUMNS; c++) columns[c] = (REAL *)work->columns + c * padded(count);
    TYPED(fill_grid)(work, axes, columns, ranked, count);

    double usual_reach = reach_at(threshold);
    for (int32_t i = 0; i < count; i++) {
        REAL area = columns[AREA][work->slots[i]];
        if (isnan(area)) {
            work->dropped[ranked[i]] = 1;
            continue;
        }
        /* This also strikes the box itself and better ones, which no longer matters: their turn is over. */
        const REAL *box = boxes + 4 * (size_t)ranked[i];
        double reach = area >= REAL_MIN ? usual_reach : INFINITY; /* A subnormal area gives a crude IoU. */
        Cells across = cells_near(&axes[0], box[0], box[2], reach);
        Cells down = cells_near(&axes[1], box[1], box[3], reach);
        for (int32_t row = down.first; row <= down.last; row++) {
            const int32_t *starts = work->starts + row * axes[0].cells;
            TYPED(strike)(columns, starts[across.first], starts[across.last + 1], box, area, threshold);
        }
    }
}
