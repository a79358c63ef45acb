"""The environment variables that a CPU worker must be started with."""

# By default glibc unmaps each large tensor when it is freed, and the next step page-faults it in again. These settings
# keep freed memory in one heap on huge pages, and prevent small cached blocks from fragmenting it.
_MALLOC_TUNABLES = {
    "mmap_max": 0,
    "trim_threshold": 1 << 32,
    "arena_max": 1,
    "hugetlb": 1,
    "tcache_count": 0,
    "mxfast": 0,
}
CPU_WORKER_ENVIRONMENT = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC_TUNABLES.items())
}
