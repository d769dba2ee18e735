; How many CPUs the process's control groups pay for. A container is often shown all the CPUs of its host, and threads
; beyond its quota only get it throttled. Version 2 keeps the quota in cpu.max, and version 1 in two files.

@quota.read = private constant [3 x i8] c"re\00"
@quota.groups = private constant [20 x i8] c"%s/proc/self/cgroup\00"
@quota.line = private constant [27 x i8] c"%*d%255[^/]%1023[^\0A]%*[^\0A]\00"
@quota.unified = private constant [3 x i8] c"::\00"
@quota.separators = private constant [3 x i8] c":,\00"
@quota.cpu = private constant [4 x i8] c"cpu\00"
@quota.max = private constant [27 x i8] c"%s/sys/fs/cgroup%s/cpu.max\00"
@quota.time = private constant [40 x i8] c"%s/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us\00"
@quota.period = private constant [41 x i8] c"%s/sys/fs/cgroup/cpu%s/cpu.cfs_period_us\00"
@quota.numbers = private constant [10 x i8] c"%lld %lld\00"

declare ptr @fopen(ptr, ptr)
declare i32 @fclose(ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i32 @strcmp(ptr, ptr)
declare ptr @strcpy(ptr, ptr)
declare ptr @strrchr(ptr, i32)
declare ptr @strtok_r(ptr, ptr, ptr)

define internal ptr @quota.open(ptr %pattern, ptr %root, ptr %group) #0 {
  %path = alloca [2048 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 2048, ptr %pattern, ptr %root, ptr %group)
  %file = call ptr @fopen(ptr %path, ptr @quota.read)
  ret ptr %file
}

; Stores the one or two numbers that a file starts with, if there is such a file.
define internal void @quota.scan(ptr %pattern, ptr %root, ptr %group, ptr %first, ptr %second) #0 {
entry:
  %file = call ptr @quota.open(ptr %pattern, ptr %root, ptr %group)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %return, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @quota.numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %return
return:
  ret void
}

; The least of `cpus` and the quotas of `group` and of those above it, rounded up. In a container, the top of the mount
; may itself be the group, so that only the last step finds a file.
define internal i64 @quota.climb(i64 %cpus, ptr %root, ptr %group, i1 %unified) #0 {
entry:
  %time.at = alloca i64
  %period.at = alloca i64
  %spare = alloca i64
  br label %level
level:
  %so.far = phi i64 [%cpus, %entry], [%least, %up]
  store i64 0, ptr %time.at
  store i64 0, ptr %period.at
  br i1 %unified, label %one.file, label %two.files
one.file:
  call void @quota.scan(ptr @quota.max, ptr %root, ptr %group, ptr %time.at, ptr %period.at)
  br label %divide
two.files:
  call void @quota.scan(ptr @quota.time, ptr %root, ptr %group, ptr %time.at, ptr %spare)
  call void @quota.scan(ptr @quota.period, ptr %root, ptr %group, ptr %period.at, ptr %spare)
  br label %divide
divide:
  %time = load i64, ptr %time.at
  %period = load i64, ptr %period.at
  %smaller = call i64 @llvm.smin.i64(i64 %time, i64 %period)
  %limited = icmp sgt i64 %smaller, 0  ; no limit is "max" or -1
  %divisor = select i1 %limited, i64 %period, i64 1
  %short = sub i64 %time, 1
  %whole = udiv i64 %short, %divisor
  %paid = add i64 %whole, 1
  %allowed = select i1 %limited, i64 %paid, i64 %so.far
  %least = call i64 @llvm.smin.i64(i64 %so.far, i64 %allowed)
  %slash = call ptr @strrchr(ptr %group, i32 47)
  %top = icmp eq ptr %slash, null
  br i1 %top, label %return, label %up
up:
  store i8 0, ptr %slash
  br label %level
return:
  ret i64 %least
}

; Copies the process's group in each version's hierarchy, from lines such as "0::/a/b" and "4:cpu,cpuacct:/a/b".
define internal void @quota.find_groups(ptr %root, ptr %unified, ptr %separate) #0 {
entry:
  %controllers = alloca [256 x i8]
  %group = alloca [1024 x i8]
  %rest = alloca ptr
  %file = call ptr @quota.open(ptr @quota.groups, ptr %root, ptr null)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %return, label %line
line:
  %fields = call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @quota.line, ptr %controllers, ptr %group)
  %whole = icmp eq i32 %fields, 2
  br i1 %whole, label %version, label %close
version:
  %order = call i32 @strcmp(ptr %controllers, ptr @quota.unified)
  %is.unified = icmp eq i32 %order, 0
  br i1 %is.unified, label %copy, label %word
word:
  %start = phi ptr [%controllers, %version], [null, %compare]
  %controller = call ptr @strtok_r(ptr %start, ptr @quota.separators, ptr %rest)
  %no.more = icmp eq ptr %controller, null
  br i1 %no.more, label %line, label %compare
compare:
  %difference = call i32 @strcmp(ptr %controller, ptr @quota.cpu)
  %is.cpu = icmp eq i32 %difference, 0
  br i1 %is.cpu, label %copy, label %word
copy:
  %destination = phi ptr [%unified, %version], [%separate, %compare]
  call ptr @strcpy(ptr %destination, ptr %group)
  br label %line
close:
  call i32 @fclose(ptr %file)
  br label %return
return:
  ret void
}

; `cpus`, or fewer. `root` is put before every path.
define weak i64 @tilewright1_within_quota(i64 %cpus, ptr %root) #0 {
  %unified = alloca [1024 x i8]
  %separate = alloca [1024 x i8]
  store i8 0, ptr %unified
  store i8 0, ptr %separate
  call void @quota.find_groups(ptr %root, ptr %unified, ptr %separate)
  %some = call i64 @quota.climb(i64 %cpus, ptr %root, ptr %unified, i1 true)
  %least = call i64 @quota.climb(i64 %some, ptr %root, ptr %separate, i1 false)
  ret i64 %least
}
