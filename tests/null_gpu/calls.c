/* The counters, which device.py reads. */
#include "calls.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

static struct Entry {
    char function[96];
    long calls;
    int status;
} entries[1024];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct Entry *entry_of(const char *function) {
    struct Entry *entry = entries;
    while (*entry->function && strcmp(entry->function, function)) entry++;
    strcpy(entry->function, function);
    return entry;
}

int count_call(const char *function) {
    pthread_mutex_lock(&lock);
    struct Entry *entry = entry_of(function);
    entry->calls++;
    pthread_mutex_unlock(&lock);
    return entry->status;
}

void null_gpu_set_status(const char *function, int status) { entry_of(function)->status = status; }

/* A line of "function calls" for each function called since the last time. */
const char *null_gpu_take_counts(void) {
    static char text[1 << 17];
    char *end = text;
    *end = 0;
    for (struct Entry *entry = entries; *entry->function; entry++) {
        if (entry->calls) end += sprintf(end, "%s %ld\n", entry->function, entry->calls);
        entry->calls = 0;
    }
    return text;
}

void *new_handle(void) {
    static atomic_long last = 1 << 20;
    return (void *)(last += 64);
}
