; What stands behind the C functions of an exported CPU kernel. cpu_object.py fills in the counts and statuses, and adds
; those functions, @export.tensors, the two @export.*.code, @export.measure, @export.unite and @export.cpu_fits.

%tensor = type { i64, i64, i64 }            ; rank, element size, place of its first axis among all axes
%code = type { ptr, ptr, i64, ptr }         ; entry point or null, constants, their number, statuses by its result
%context = type { ptr, ptr, i64, ptr, i64 } ; tilewright_context
; Every extent, the bytes of each tensor, and bytes of shared and worker scratch for the dense and the strided code.
%measures = type { [$axes x i64], [$arrays x i64], [2 x [2 x i64]] }

@tilewright1_threads = weak global i64 0
@export.cpu_checked = internal global i8 0
@export.threads_variable = private constant [23 x i8] c"TILEWRIGHT_NUM_THREADS\00"
@export.root = private constant [1 x i8] zeroinitializer

declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i1024 @llvm.ctpop.i1024(i1024)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define weak i64 @tilewright1_default_threads() #0 {
entry:
  %cpus = alloca i1024, align 16
  %known = load atomic i64, ptr @tilewright1_threads acquire, align 8
  %first = icmp eq i64 %known, 0
  br i1 %first, label %environment, label %return
environment:
  call i32 @pthread_atfork(ptr null, ptr null, ptr @tilewright1_reset_pool)
  %setting = call ptr @getenv(ptr @export.threads_variable)
  %unset = icmp eq ptr %setting, null
  br i1 %unset, label %affinity, label %parse
parse:
  %asked = call i64 @atol(ptr %setting)
  %valid = icmp sgt i64 %asked, 0
  br i1 %valid, label %remember, label %affinity
affinity:
  store i1024 1, ptr %cpus
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %cpus)
  %mask = load i1024, ptr %cpus
  %set = call i1024 @llvm.ctpop.i1024(i1024 %mask)
  %visible = trunc i1024 %set to i64
  %usable = call i64 @tilewright1_within_quota(i64 %visible, ptr @export.root)
  br label %remember
remember:
  %found = phi i64 [%asked, %parse], [%usable, %affinity]
  %capped = call i64 @llvm.smin.i64(i64 %found, i64 $max_threads)
  store atomic i64 %capped, ptr @tilewright1_threads release, align 8
  br label %return
return:
  %threads = phi i64 [%known, %entry], [%capped, %remember]
  ret i64 %threads
}

; The same if `wanted`. An engine that brings its own threads may forbid the files and the allocations that this takes.
define internal i64 @export.default_threads(i1 %wanted) #0 {
entry:
  br i1 %wanted, label %find, label %skip
find:
  %threads = call i64 @tilewright1_default_threads()
  ret i64 %threads
skip:
  ret i64 0
}

; Scratch for one of the two codes, with room to align it; negative if that overflows.
define internal i64 @export.scratch_for(ptr %measures, i64 %which, i64 %workers) #0 {
  %overflow = alloca i1
  store i1 false, ptr %overflow
  %at = getelementptr %measures, ptr %measures, i64 0, i32 2, i64 %which
  %pair = load [2 x i64], ptr %at
  %shared = extractvalue [2 x i64] %pair, 0
  %each = extractvalue [2 x i64] %pair, 1
  %all = call i64 @size.mul(ptr %overflow, i64 %each, i64 %workers)
  %exact = call i64 @size.add(ptr %overflow, i64 %shared, i64 %all)
  %padded = call i64 @size.add(ptr %overflow, i64 %exact, i64 63)
  %none = icmp eq i64 %exact, 0
  %bytes = select i1 %none, i64 0, i64 %padded
  %overflowed = load i1, ptr %overflow
  %result = select i1 %overflowed, i64 -1, i64 %bytes
  ret i64 %result
}

define internal i32 @export.scratch_bytes(ptr %bytes, i64 %asked, ptr %sizes) #0 {
entry:
  %measures = alloca %measures
  %measured = call i32 @export.measure(ptr %sizes, ptr %measures)
  %sound = icmp eq i32 %measured, 0
  br i1 %sound, label %count, label %return
count:
  %unsaid = icmp eq i64 %asked, 0
  %default = call i64 @export.default_threads(i1 %unsaid)
  %workers = select i1 %unsaid, i64 %default, i64 %asked
  %dense = call i64 @export.scratch_for(ptr %measures, i64 0, i64 %workers)
  %strided = call i64 @export.scratch_for(ptr %measures, i64 1, i64 %workers)
  %most = call i64 @llvm.umax.i64(i64 %dense, i64 %strided)
  %too.much = icmp slt i64 %most, 0
  %bad.workers = icmp slt i64 %asked, 0
  %nowhere = icmp eq ptr %bytes, null
  %status.0 = select i1 %too.much, i32 $BAD_SIZE, i32 0
  %status.1 = select i1 %bad.workers, i32 $BAD_CONTEXT, i32 %status.0
  %status.2 = select i1 %nowhere, i32 $BAD_POINTER, i32 %status.1
  %fine = icmp eq i32 %status.2, 0
  br i1 %fine, label %write, label %return
write:
  store i64 %most, ptr %bytes
  br label %return
return:
  %status = phi i32 [%measured, %entry], [%status.2, %count], [0, %write]
  ret i32 %status
}

; Copies the shape of tensor `number`, unless `shape` is null.
define internal void @export.copy_shape(ptr %shape, i64 %number, ptr %measures) #0 {
entry:
  %unwanted = icmp eq ptr %shape, null
  br i1 %unwanted, label %return, label %copy
copy:
  %tensor.at = getelementptr %tensor, ptr @export.tensors, i64 %number
  %tensor = load %tensor, ptr %tensor.at
  %rank = extractvalue %tensor %tensor, 0
  %first = extractvalue %tensor %tensor, 2
  %extents = getelementptr i64, ptr %measures, i64 %first
  %bytes = mul i64 %rank, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %shape, ptr %extents, i64 %bytes, i1 false)
  br label %return
return:
  ret void
}

; Checks tensor `number`, and writes its strides and span. Sets `any.view` if it is not dense. Returns a status.
; The span of a view is only its dense part, so that interleaved views are not taken to overlap.
define internal i32 @export.inspect(i64 %number, ptr %data, ptr %given, ptr %measures, ptr %strides, ptr %span, ptr %any.view) #0 {
entry:
  %tensor.at = getelementptr %tensor, ptr @export.tensors, i64 %number
  %tensor = load %tensor, ptr %tensor.at
  %rank = extractvalue %tensor %tensor, 0
  %itemsize = extractvalue %tensor %tensor, 1
  %first = extractvalue %tensor %tensor, 2
  %bytes.at = getelementptr %measures, ptr %measures, i64 0, i32 1, i64 %number
  %bytes = load i64, ptr %bytes.at
  %occupied = icmp ne i64 %bytes, 0
  %has.strides = icmp ne ptr %given, null
  %consult = and i1 %occupied, %has.strides
  %written = icmp uge i64 %number, $inputs
  br label %axes
axes:
  %left = phi i64 [%rank, %entry], [%axis, %note]
  %dense = phi i64 [1, %entry], [%dense.next, %note]
  %run = phi i64 [1, %entry], [%run.next, %note]
  %regular = phi i1 [true, %entry], [%regular.next, %note]
  %more = icmp sgt i64 %left, 0
  br i1 %more, label %look, label %address
look:
  %axis = sub i64 %left, 1
  %place = add i64 %first, %axis
  %extent.at = getelementptr i64, ptr %measures, i64 %place
  %extent = load i64, ptr %extent.at
  %long = icmp sgt i64 %extent, 1
  %matters = and i1 %consult, %long
  br i1 %matters, label %read, label %note
read:
  %given.at = getelementptr i64, ptr %given, i64 %axis
  %theirs = load i64, ptr %given.at
  %last = icmp eq i64 %left, %rank
  %spaced = icmp ne i64 %theirs, 1
  %sparse.rows = and i1 %last, %spaced
  %still = icmp eq i64 %theirs, 0
  %collides = and i1 %written, %still
  %refused = or i1 %sparse.rows, %collides
  br i1 %refused, label %bad.strides, label %note
note:
  %stride = phi i64 [%dense, %look], [%theirs, %read]
  %stride.at = getelementptr i64, ptr %strides, i64 %place
  store i64 %stride, ptr %stride.at
  %usual = icmp eq i64 %stride, %dense
  %regular.next = and i1 %regular, %usual
  %dense.next = mul i64 %dense, %extent
  %run.next = select i1 %regular.next, i64 %dense.next, i64 %run
  br label %axes
address:
  %seen = load i1, ptr %any.view
  %seen.now = select i1 %regular, i1 %seen, i1 true
  store i1 %seen.now, ptr %any.view
  %low = ptrtoint ptr %data to i64
  %length = mul i64 %run, %itemsize
  %high = add i64 %low, %length
  %span.0 = insertvalue %span poison, i64 %low, 0
  %span.1 = insertvalue %span %span.0, i64 %high, 1
  store %span %span.1, ptr %span
  %null = icmp eq i64 %low, 0
  %misalignment = urem i64 %low, %itemsize
  %misaligned = icmp ne i64 %misalignment, 0
  %unusable = or i1 %null, %misaligned
  %bad = and i1 %occupied, %unusable
  %status = select i1 %bad, i32 $BAD_POINTER, i32 0
  ret i32 %status
bad.strides:
  ret i32 $BAD_STRIDES
}

; Finds threads and scratch, and runs one of the two codes.
define internal i32 @export.launch(%code %code, i64 %which, ptr %buffers, ptr %sizes, ptr %strides, ptr %measures, ptr %given) #0 {
entry:
  %bad.value = alloca i64
  %absent = icmp eq ptr %given, null
  br i1 %absent, label %threads, label %read
read:
  %theirs = load %context, ptr %given
  br label %threads
threads:
  %context = phi %context [zeroinitializer, %entry], [%theirs, %read]
  %their.for = extractvalue %context %context, 0
  %their.pool = extractvalue %context %context, 1
  %asked = extractvalue %context %context, 2
  %their.scratch = extractvalue %context %context, 3
  %their.bytes = extractvalue %context %context, 4
  %ours = icmp eq ptr %their.for, null
  %default.threads = call i64 @export.default_threads(i1 %ours)
  %unsaid = icmp eq i64 %asked, 0
  %capped = call i64 @llvm.smin.i64(i64 %asked, i64 $max_threads)
  %our.threads = select i1 %unsaid, i64 %default.threads, i64 %capped
  %our.pool = inttoptr i64 %our.threads to ptr
  %workers = select i1 %ours, i64 %our.threads, i64 %asked
  %parallel_for = select i1 %ours, ptr @tilewright1_parallel_for, ptr %their.for
  %pool = select i1 %ours, ptr %our.pool, ptr %their.pool
  %staffed = icmp sgt i64 %workers, 0
  br i1 %staffed, label %memory, label %bad.context
memory:
  %bytes = call i64 @export.scratch_for(ptr %measures, i64 %which, i64 %workers)
  %needed = icmp ne i64 %bytes, 0
  %lent = icmp ne ptr %their.scratch, null
  %borrow = select i1 %lent, i1 false, i1 %needed
  %absurd = icmp slt i64 %bytes, 0
  br i1 %absurd, label %no.memory, label %source
source:
  br i1 %borrow, label %take, label %align
align:
  %enough = icmp uge i64 %their.bytes, %bytes
  %address = ptrtoint ptr %their.scratch to i64
  %negated = sub i64 0, %address
  %gap = and i64 %negated, 63
  %aligned = getelementptr i8, ptr %their.scratch, i64 %gap
  br i1 %enough, label %call, label %bad.context
take:
  %taken = call ptr @tilewright1_take_scratch(i64 %bytes)
  %refused = icmp eq ptr %taken, null
  br i1 %refused, label %no.memory, label %call
call:
  %scratch = phi ptr [%aligned, %align], [%taken, %take]
  %entry.point = extractvalue %code %code, 0
  %failure = call i32 @frame.enter(ptr %entry.point, ptr %buffers, ptr %sizes, ptr %strides, ptr %scratch, ptr %parallel_for, ptr %pool, ptr %bad.value)
  br i1 %borrow, label %give.back, label %return
give.back:
  call void @tilewright1_return_scratch(ptr %scratch)
  br label %return
return:
  %statuses = extractvalue %code %code, 3
  %status.at = getelementptr i32, ptr %statuses, i32 %failure
  %status = load i32, ptr %status.at
  ret i32 %status
bad.context:
  ret i32 $BAD_CONTEXT
no.memory:
  ret i32 $NO_MEMORY
}

; `arrays` holds a pointer to data and one to strides for each tensor.
define internal i32 @export.run(ptr %arrays, ptr %sizes, ptr %context) #0 {
entry:
  %measures = alloca %measures
  %buffers = alloca [$buffers x ptr]
  %strides = alloca [$axes x i64]
  %spans = alloca [$arrays x %span]
  %any.view = alloca i1
  store i1 false, ptr %any.view
  %checked = load atomic i8, ptr @export.cpu_checked monotonic, align 1
  %first.call = icmp eq i8 %checked, 0
  br i1 %first.call, label %ask.cpu, label %measure
ask.cpu:
  %fits = call i1 @export.cpu_fits()
  br i1 %fits, label %remember, label %refuse
remember:
  store atomic i8 1, ptr @export.cpu_checked monotonic, align 1
  br label %measure
measure:
  %measured = call i32 @export.measure(ptr %sizes, ptr %measures)
  %sound = icmp eq i32 %measured, 0
  br i1 %sound, label %inspect, label %refuse
inspect:
  %number = phi i64 [0, %measure], [%number.next, %inspected]
  %pair.at = getelementptr [2 x ptr], ptr %arrays, i64 %number
  %pair = load [2 x ptr], ptr %pair.at
  %data = extractvalue [2 x ptr] %pair, 0
  %given = extractvalue [2 x ptr] %pair, 1
  %buffer = getelementptr ptr, ptr %buffers, i64 %number
  store ptr %data, ptr %buffer
  %span = getelementptr %span, ptr %spans, i64 %number
  %verdict = call i32 @export.inspect(i64 %number, ptr %data, ptr %given, ptr %measures, ptr %strides, ptr %span, ptr %any.view)
  %accepted = icmp eq i32 %verdict, 0
  br i1 %accepted, label %inspected, label %refuse
inspected:
  %number.next = add i64 %number, 1
  %again = icmp ult i64 %number.next, $arrays
  br i1 %again, label %inspect, label %separate
separate:
  %strided = load i1, ptr %any.view
  call void @export.unite(ptr %spans, ptr %strides, i1 %strided)
  %overlaps = call i1 @frame.overlap(ptr %spans, i64 $inputs, i64 $arrays)
  br i1 %overlaps, label %refuse, label %choose
choose:
  %code.at = select i1 %strided, ptr @export.strided.code, ptr @export.dense.code
  %code = load %code, ptr %code.at
  %entry.point = extractvalue %code %code, 0
  %missing = icmp eq ptr %entry.point, null
  br i1 %missing, label %refuse, label %launch
launch:
  %constants = extractvalue %code %code, 1
  %constant.count = extractvalue %code %code, 2
  %constant.bytes = mul i64 %constant.count, 8
  %constant.buffers = getelementptr ptr, ptr %buffers, i64 $arrays
  call void @llvm.memcpy.p0.p0.i64(ptr %constant.buffers, ptr %constants, i64 %constant.bytes, i1 false)
  %which = zext i1 %strided to i64
  %status = call i32 @export.launch(%code %code, i64 %which, ptr %buffers, ptr %sizes, ptr %strides, ptr %measures, ptr %context)
  ret i32 %status
refuse:
  %reason = phi i32 [$UNSUPPORTED_CPU, %ask.cpu], [%measured, %measure], [%verdict, %inspect], [$OVERLAP, %separate], [$BAD_STRIDES, %choose]
  ret i32 %reason
}
