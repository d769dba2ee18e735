"""Running what was built: targets, the kernel file, argument checks, loaders, the thread pool and the cache."""
