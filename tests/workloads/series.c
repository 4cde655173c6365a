/* Writes a time series with parallel HDF5, one row a step.
 *
 *   series STEPS
 *
 * closed.h5 is opened and closed at each step, and open.h5 stays open. The number of rows, and a sum that is changed
 * in place, are read from the files. So a file that is ahead of the ranks' memory spoils all that follows.
 *
 * Prints "step N" after each step.
 */
#include <hdf5.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

/* A rank's part of a row, and how often a step stirs it. */
enum { WIDTH = 1024, SWEEPS = 20000 };

static int rank, size;
static hid_t parallel, collective;
static uint64_t cells[WIDTH];

static hid_t must(hid_t result) {
    if (result < 0) MPI_Abort(MPI_COMM_WORLD, 1);
    return result;
}

static void add_dataset(hid_t file, const char *name, hsize_t rows) {
    hsize_t width = (hsize_t)size * WIDTH;
    hid_t space = must(H5Screate_simple(2, (hsize_t[]){rows, width}, (hsize_t[]){H5S_UNLIMITED, width}));
    hid_t layout = must(H5Pcreate(H5P_DATASET_CREATE));
    /* A chunk is filled over several steps, and holds the cells of all ranks. */
    must(H5Pset_chunk(layout, 2, (hsize_t[]){4, width}));
    must(H5Pset_fill_time(layout, H5D_FILL_TIME_ALLOC));
    /* Without dates, two runs write the same bytes. */
    must(H5Pset_obj_track_times(layout, 0));
    must(H5Dclose(must(H5Dcreate2(file, name, H5T_NATIVE_UINT64, space, H5P_DEFAULT, layout, H5P_DEFAULT))));
    must(H5Pclose(layout));
    must(H5Sclose(space));
}

static hid_t create(const char *path) {
    hid_t file = must(H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, parallel));
    add_dataset(file, "series", 0);
    add_dataset(file, "sum", 1);
    return file;
}

static void transfer(hid_t dataset, hsize_t row, uint64_t *part, int is_write) {
    hsize_t start[] = {row, (hsize_t)rank * WIDTH}, count[] = {1, WIDTH};
    hid_t memory = must(H5Screate_simple(2, count, NULL)), space = must(H5Dget_space(dataset));
    must(H5Sselect_hyperslab(space, H5S_SELECT_SET, start, NULL, count, NULL));
    must(is_write ? H5Dwrite(dataset, H5T_NATIVE_UINT64, memory, space, collective, part)
                  : H5Dread(dataset, H5T_NATIVE_UINT64, memory, space, collective, part));
    must(H5Sclose(space));
    must(H5Sclose(memory));
}

static void record(hid_t file) {
    hid_t series = must(H5Dopen2(file, "series", H5P_DEFAULT)), sum = must(H5Dopen2(file, "sum", H5P_DEFAULT));
    hid_t space = must(H5Dget_space(series));
    hsize_t shape[2];
    must(H5Sget_simple_extent_dims(space, shape, NULL));
    must(H5Sclose(space));
    shape[0]++;
    must(H5Dset_extent(series, shape));
    transfer(series, shape[0] - 1, cells, 1);

    uint64_t total[WIDTH];
    transfer(sum, 0, total, 0);
    for (int i = 0; i < WIDTH; i++) total[i] += cells[i];
    transfer(sum, 0, total, 1);
    must(H5Dclose(sum));
    must(H5Dclose(series));
    must(H5Fflush(file, H5F_SCOPE_GLOBAL));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int steps = argc > 1 ? atoi(argv[1]) : 20;
    must(H5Pset_fapl_mpio(parallel = must(H5Pcreate(H5P_FILE_ACCESS)), MPI_COMM_WORLD, MPI_INFO_NULL));
    must(H5Pset_dxpl_mpio(collective = must(H5Pcreate(H5P_DATASET_XFER)), H5FD_MPIO_COLLECTIVE));

    must(H5Fclose(create("closed.h5")));
    hid_t held = create("open.h5");
    uint64_t state = rank + 1;
    for (int step = 1; step <= steps; step++) {
        for (int sweep = 0; sweep < SWEEPS; sweep++)
            for (int i = 0; i < WIDTH; i++) cells[i] ^= state = (state ^ state >> 29) * 0x9e3779b97f4a7c15u + 1;
        record(held);
        hid_t reopened = must(H5Fopen("closed.h5", H5F_ACC_RDWR, parallel));
        record(reopened);
        must(H5Fclose(reopened));
        if (rank == 0) printf("step %d\n", step), fflush(stdout);
    }
    must(H5Fclose(held));
    MPI_Finalize();
    return 0;
}
