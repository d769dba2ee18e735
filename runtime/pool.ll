; The thread pool, shared by every kernel in a process. Filled in by support.py.
;
; A job's range is cut into one share for each thread, so a thread meets the same data on every call. It takes shrinking
; chunks from the front of its own share, then from the back of the others'. The caller is thread 0, and waits for work
; done, never for threads: one that is asleep, slow or missing costs only speed.
;
; Exported objects each carry a weak copy. Change the 1 in these names whenever the state or its protocol changes.

; A share is one word: begin (24 bits), end (24 bits), then the job's number of threads, so that claiming a chunk
; also proves that the claimer has scratch memory in that job. Only after a claim may a thread read the job.
%share = type { i64, [15 x i64] }
%job = type { ptr, ptr, i64, i64 }  ; task, closure, count, iterations in a unit of a share
%pool = type {
  [256 x %share],
  %job, i64, i64, [10 x i64],  ; 1 job, 2 its number of threads, 3 jobs so far
  i64, [15 x i64],             ; 5 units not yet done
  i32, i32, i64,               ; 7 whether a caller owns the pool, 8 sleeping workers, 9 threads so far, or 0
  [16 x i64], [16 x i64]       ; 10 mutex, 11 condition variable
}
@tilewright1_pool = weak global %pool zeroinitializer, align 128

declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define internal i64 @pool.nanoseconds() #0 {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $monotonic_clock, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; Runs chunks of one share until it is empty, and returns how many units they held.
define internal i64 @pool.drain(i64 %owner, i64 %me) #0 {
entry:
  %share = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 0, i64 %owner
  %own = icmp eq i64 %owner, %me
  br label %look
look:
  %done = phi i64 [0, %entry], [%done, %claim], [%more, %run]
  %word = load atomic i64, ptr %share monotonic, align 8
  %begin = and i64 %word, 16777215
  %upper = lshr i64 %word, 24
  %end = and i64 %upper, 16777215
  %threads = lshr i64 %word, 48
  %left = sub i64 %end, %begin
  %any = icmp sgt i64 %left, 0
  %invited = icmp ult i64 %me, %threads
  %go = and i1 %any, %invited
  br i1 %go, label %claim, label %empty
claim:
  %rounded = add i64 %left, 2
  %units = udiv i64 %rounded, 3
  %front.taken = add i64 %word, %units
  %back.units = shl i64 %units, 24
  %back.taken = sub i64 %word, %back.units
  %taken = select i1 %own, i64 %front.taken, i64 %back.taken
  %swap = cmpxchg ptr %share, i64 %word, i64 %taken acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %job = load %job, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 1)
  %task = extractvalue %job %job, 0
  %closure = extractvalue %job %job, 1
  %count = extractvalue %job %job, 2
  %grain = extractvalue %job %job, 3
  %back = sub i64 %end, %units
  %first.unit = select i1 %own, i64 %begin, i64 %back
  %last.unit = add i64 %first.unit, %units
  %first = mul i64 %first.unit, %grain
  %beyond = mul i64 %last.unit, %grain
  %last = call i64 @llvm.smin.i64(i64 %beyond, i64 %count)
  call void %task(ptr %closure, i64 %first, i64 %last, i64 %me)
  %more = add i64 %done, %units
  br label %look
empty:
  ret i64 %done
}

define internal void @pool.work(i64 %me) #0 {
entry:
  %threads = load atomic i64, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 2) monotonic, align 8
  br label %next
next:
  %step = phi i64 [0, %entry], [%step.next, %next]
  %done = phi i64 [0, %entry], [%total, %next]
  %ahead = add i64 %me, %step
  %owner = urem i64 %ahead, %threads
  %units = call i64 @pool.drain(i64 %owner, i64 %me)
  %total = add i64 %done, %units
  %step.next = add i64 %step, 1
  %again = icmp ult i64 %step.next, %threads
  br i1 %again, label %next, label %report
report:
  atomicrmw sub ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 5), i64 %total release
  ret void
}

; Returns the number of a job after `seen`. Waking takes some 50 us, so it first spins for 150 us.
define internal i64 @pool.await(i64 %seen) #0 {
entry:
  %jobs = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 3
  %sleepers = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 8
  %mutex = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 10
  %wake = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 11
  %start = call i64 @pool.nanoseconds()
  br label %spin
spin:
  %spins = phi i64 [1, %entry], [%spins.next, %pause], [%spins.next, %clock]
  %latest = load atomic i64, ptr %jobs acquire, align 8
  %idle = icmp eq i64 %latest, %seen
  br i1 %idle, label %pause, label %found
pause:
  $pause
  %spins.next = add i64 %spins, 1
  %phase = and i64 %spins, 63
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %clock, label %spin
clock:
  %now = call i64 @pool.nanoseconds()
  %waited = sub i64 %now, %start
  %patient = icmp ult i64 %waited, 150000
  br i1 %patient, label %spin, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers, i32 1 seq_cst
  br label %check
check:
  %woken = load atomic i64, ptr %jobs seq_cst, align 8
  %still = icmp eq i64 %woken, %seen
  br i1 %still, label %sleep, label %unlock
sleep:
  call i32 @pthread_cond_wait(ptr %wake, ptr %mutex)
  br label %check
unlock:
  atomicrmw sub ptr %sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret i64 %woken
found:
  ret i64 %latest
}

define internal ptr @pool.worker(ptr %number) #0 {
entry:
  %me = ptrtoint ptr %number to i64
  br label %serve
serve:
  %seen = phi i64 [0, %entry], [%job, %serve]
  %job = call i64 @pool.await(i64 %seen)
  call void @pool.work(i64 %me)
  br label %serve
}

; Starts the workers that are missing. If the system refuses one, the others take its share.
define internal void @pool.grow(i64 %threads) #0 {
entry:
  %attributes = alloca [16 x i64]
  %thread = alloca i64
  %started.at = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 9
  %started = load i64, ptr %started.at
  %enough = icmp uge i64 %started, %threads
  br i1 %enough, label %return, label %prepare
prepare:
  store i64 %threads, ptr %started.at
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %fresh = icmp eq i64 %started, 0
  br i1 %fresh, label %initialise, label %create
initialise:
  call i32 @pthread_mutex_init(ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 10), ptr null)
  call i32 @pthread_cond_init(ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 11), ptr null)
  br label %create
create:
  %id = phi i64 [%started, %prepare], [1, %initialise], [%id.next, %created]
  %number = inttoptr i64 %id to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @pool.worker, ptr %number)
  %running = icmp eq i32 %error, 0
  br i1 %running, label %detach, label %created
detach:
  %handle = load i64, ptr %thread
  call i32 @pthread_detach(i64 %handle)
  br label %created
created:
  %id.next = add i64 %id, 1
  %again = icmp ult i64 %id.next, %threads
  br i1 %again, label %create, label %finish
finish:
  call i32 @pthread_attr_destroy(ptr %attributes)
  br label %return
return:
  ret void
}

define internal void @pool.publish(ptr %task, ptr %closure, i64 %count, i64 %threads) #0 {
entry:
  %coarse = lshr i64 %count, 23
  %grain = add i64 %coarse, 1
  %padded = add i64 %count, %coarse
  %units = udiv i64 %padded, %grain
  %job.0 = insertvalue %job poison, ptr %task, 0
  %job.1 = insertvalue %job %job.0, ptr %closure, 1
  %job.2 = insertvalue %job %job.1, i64 %count, 2
  %job.3 = insertvalue %job %job.2, i64 %grain, 3
  store %job %job.3, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 1)
  store atomic i64 %threads, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 2) monotonic, align 8
  store atomic i64 %units, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 5) monotonic, align 8
  %tag = shl i64 %threads, 48
  br label %deal
deal:
  %owner = phi i64 [0, %entry], [%owner.next, %deal]
  %begin = phi i64 [0, %entry], [%end, %deal]
  %owner.next = add i64 %owner, 1
  %scaled = mul i64 %units, %owner.next
  %end = udiv i64 %scaled, %threads
  %upper = shl i64 %end, 24
  %range = or i64 %upper, %begin
  %word = or i64 %tag, %range
  %share = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 0, i64 %owner
  store atomic i64 %word, ptr %share release, align 8
  %again = icmp ult i64 %owner.next, %threads
  br i1 %again, label %deal, label %announce
announce:
  atomicrmw add ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 3), i64 1 seq_cst
  %sleepers = load atomic i32, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 8) seq_cst, align 4
  %awake = icmp eq i32 %sleepers, 0
  br i1 %awake, label %return, label %rouse
rouse:
  %mutex = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 10
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 11))
  br label %return
return:
  ret void
}

; The `parallel_for` of a frame, whose `pool` is the number of threads to use, at most 256.
; A caller that finds the pool busy does its work alone.
define weak void @tilewright1_parallel_for(ptr %limit, ptr %task, ptr %closure, i64 %count) #0 {
entry:
  %owned = getelementptr %pool, ptr @tilewright1_pool, i64 0, i32 7
  %allowed = ptrtoint ptr %limit to i64
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %count)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %acquire, label %small
small:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %alone, label %return
acquire:
  %swap = cmpxchg ptr %owned, i32 0, i32 1 acquire monotonic
  %won = extractvalue { i32, i1 } %swap, 1
  br i1 %won, label %share, label %alone
alone:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %return
share:
  call void @pool.grow(i64 %threads)
  call void @pool.publish(ptr %task, ptr %closure, i64 %count, i64 %threads)
  call void @pool.work(i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %share], [%spins.next, %pause], [%spins.next, %yield]
  %left = load atomic i64, ptr getelementptr (%pool, ptr @tilewright1_pool, i64 0, i32 5) acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %release, label %pause
pause:
  $pause
  %spins.next = add i64 %spins, 1
  %brief = icmp ult i64 %spins, 2000
  br i1 %brief, label %wait, label %yield
yield:  ; the last worker may be waiting for this very core
  call i32 @sched_yield()
  br label %wait
release:
  store atomic i32 0, ptr %owned release, align 4
  br label %return
return:
  ret void
}

; For the child of a fork, which has no workers.
define weak void @tilewright1_reset_pool() #0 {
  %bytes = ptrtoint ptr getelementptr (%pool, ptr null, i64 1) to i64
  call void @llvm.memset.p0.i64(ptr @tilewright1_pool, i8 0, i64 %bytes, i1 false)
  ret void
}
