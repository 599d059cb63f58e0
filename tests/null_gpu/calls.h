/* What every stand-in function shares: it is counted, and a test can make it fail. */
#pragma once
#include <stddef.h>

/* Returns the status that a test has set for this function, or 0. */
int count_call(const char *function);
void *new_handle(void);
int device_attribute(int attribute);

#define COUNTED                            \
    do {                                   \
        int status = count_call(__func__); \
        if (status) return status;         \
    } while (0)
/* The body of a function that only hands back one value. */
#define GIVES(place, value) \
    {                       \
        COUNTED;            \
        *place = value;     \
        return 0;           \
    }
#define DEVICE_NAME "Null GPU"
#define DEVICE_MEMORY (80ul << 30)
