; `replay(plans, inputs, out)`, a Python builtin. If the arrays are laid out as in one of `plans`, all of which Python
; has validated, it runs that plan and returns the outputs; otherwise it returns None. cpu.py builds the plans.

; The start of a NumPy array, which is part of NumPy's binary interface, and of its dtype.
%ndarray = type { [$type_offset x i8], ptr, ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; type data ndim shape strides base dtype flags
%dtype = type { [$type_offset x i8], ptr, ptr, i64 }                             ; the last: kind, byte order, type number

; A plan is the tuple (table, allocate, fail, ...). Its table is a header, then one layout for each array.
%header = type {
  ptr, i64, i64, i64,  ; 0 entry point, 1 inputs, 2 outputs, 3 whether outputs come as a tuple
  i64, ptr,            ; 4 bytes of scratch, 5 threads
  ptr, ptr, ptr, i64,  ; 6 sizes, 7 strides, 8 constants, 9 their number
  ptr, i64             ; 10 pairs of an input and an output that may be one array, 11 their number
}
%layout = type {
  ptr, i64, i64, i32, i32,  ; 0 type, 1 dtype, 2 address bits that must be 0, 3 flags that must be set, 4 ndim
  i64, i64                  ; 5, 6 the span of bytes, from the data; then come the shape and the strides
}

@_Py_NoneStruct = external global i8
@PyTuple_Type = external global i8
declare i64 @PyList_Size(ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare void @PyErr_Clear()
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
@two_ints = private constant [3 x i8] c"iL\00"

define internal ptr @type_of(ptr %object) #0 {
  %at = getelementptr %ndarray, ptr %object, i64 0, i32 1
  %type = load ptr, ptr %at
  ret ptr %type
}

; If `object` fits `expected`, notes where its data is and returns the next layout; otherwise returns null.
define internal ptr @match_array(ptr %object, ptr %expected, ptr %buffer, ptr %span) #0 {
entry:
  %layout = load %layout, ptr %expected
  %type = call ptr @type_of(ptr %object)
  %type.wanted = extractvalue %layout %layout, 0
  %is.array = icmp eq ptr %type, %type.wanted
  br i1 %is.array, label %fields, label %differs
fields:
  %data.at = getelementptr %ndarray, ptr %object, i64 0, i32 2
  %ndim.at = getelementptr %ndarray, ptr %object, i64 0, i32 3
  %shape.at = getelementptr %ndarray, ptr %object, i64 0, i32 4
  %strides.at = getelementptr %ndarray, ptr %object, i64 0, i32 5
  %dtype.at = getelementptr %ndarray, ptr %object, i64 0, i32 7
  %flags.at = getelementptr %ndarray, ptr %object, i64 0, i32 8
  %data = load i64, ptr %data.at
  %ndim = load i32, ptr %ndim.at
  %shape = load ptr, ptr %shape.at
  %strides = load ptr, ptr %strides.at
  %dtype = load ptr, ptr %dtype.at
  %flags = load i32, ptr %flags.at
  %element.at = getelementptr %dtype, ptr %dtype, i64 0, i32 3
  %element = load i64, ptr %element.at
  %element.wanted = extractvalue %layout %layout, 1
  %low.bits = extractvalue %layout %layout, 2
  %flags.wanted = extractvalue %layout %layout, 3
  %ndim.wanted = extractvalue %layout %layout, 4
  %same.element = icmp eq i64 %element, %element.wanted
  %misalignment = and i64 %data, %low.bits
  %aligned = icmp eq i64 %misalignment, 0
  %flags.set = and i32 %flags, %flags.wanted
  %same.flags = icmp eq i32 %flags.set, %flags.wanted
  %same.ndim = icmp eq i32 %ndim, %ndim.wanted
  %ok.0 = and i1 %same.element, %aligned
  %ok.1 = and i1 %same.flags, %same.ndim
  %ok = and i1 %ok.0, %ok.1
  %rank = sext i32 %ndim to i64
  %shape.wanted = getelementptr %layout, ptr %expected, i64 1
  %strides.wanted = getelementptr i64, ptr %shape.wanted, i64 %rank
  br i1 %ok, label %axes, label %differs
axes:
  %axis = phi i64 [0, %fields], [%axis.next, %compare]
  %more = icmp slt i64 %axis, %rank
  br i1 %more, label %compare, label %fits
compare:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %extent.wanted.at = getelementptr i64, ptr %shape.wanted, i64 %axis
  %stride.wanted.at = getelementptr i64, ptr %strides.wanted, i64 %axis
  %extent = load i64, ptr %extent.at
  %stride = load i64, ptr %stride.at
  %extent.wanted = load i64, ptr %extent.wanted.at
  %stride.wanted = load i64, ptr %stride.wanted.at
  %same.extent = icmp eq i64 %extent, %extent.wanted
  %same.stride = icmp eq i64 %stride, %stride.wanted
  %same = and i1 %same.extent, %same.stride
  %axis.next = add i64 %axis, 1
  br i1 %same, label %axes, label %differs
fits:
  store i64 %data, ptr %buffer
  %below = extractvalue %layout %layout, 5
  %above = extractvalue %layout %layout, 6
  %low = add i64 %data, %below
  %high = add i64 %data, %above
  %span.0 = insertvalue %span poison, i64 %low, 0
  %span.1 = insertvalue %span %span.0, i64 %high, 1
  store %span %span.1, ptr %span
  %next = getelementptr i64, ptr %strides.wanted, i64 %rank
  ret ptr %next
differs:
  ret ptr null
}

; The same for a tuple of `count` arrays.
define internal ptr @match_tuple(ptr %tuple, i64 %count, ptr %first, ptr %buffers, ptr %spans) #0 {
entry:
  %type = call ptr @type_of(ptr %tuple)
  %is.tuple = icmp eq ptr %type, @PyTuple_Type
  br i1 %is.tuple, label %measure, label %differs
measure:
  %length = call i64 @PyTuple_Size(ptr %tuple)
  %same.length = icmp eq i64 %length, %count
  br i1 %same.length, label %items, label %differs
items:
  %number = phi i64 [0, %measure], [%number.next, %item]
  %layout = phi ptr [%first, %measure], [%next, %item]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %item, label %fits
item:
  %object = call ptr @PyTuple_GetItem(ptr %tuple, i64 %number)
  %buffer = getelementptr ptr, ptr %buffers, i64 %number
  %span = getelementptr %span, ptr %spans, i64 %number
  %next = call ptr @match_array(ptr %object, ptr %layout, ptr %buffer, ptr %span)
  %number.next = add i64 %number, 1
  %failed = icmp eq ptr %next, null
  br i1 %failed, label %differs, label %items
fits:
  ret ptr %layout
differs:
  ret ptr null
}

; Runs the kernel without the GIL. Returns its status, or -1 if there is no memory for scratch.
define internal i32 @run(ptr %table, ptr %buffers, ptr %bad.value) #0 {
entry:
  %header = load %header, ptr %table
  %bytes = extractvalue %header %header, 4
  %needed = icmp ne i64 %bytes, 0
  br i1 %needed, label %take, label %call
take:
  %taken = call ptr @tilewright1_take_scratch(i64 %bytes)
  %refused = icmp eq ptr %taken, null
  br i1 %refused, label %exhausted, label %call
call:
  %scratch = phi ptr [null, %entry], [%taken, %take]
  %kernel = extractvalue %header %header, 0
  %threads = extractvalue %header %header, 5
  %sizes = extractvalue %header %header, 6
  %strides = extractvalue %header %header, 7
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @frame.enter(ptr %kernel, ptr %buffers, ptr %sizes, ptr %strides, ptr %scratch, ptr @tilewright1_parallel_for, ptr %threads, ptr %bad.value)
  call void @PyEval_RestoreThread(ptr %thread)
  br i1 %needed, label %give.back, label %return
give.back:
  call void @tilewright1_return_scratch(ptr %scratch)
  br label %return
return:
  ret i32 %status
exhausted:
  ret i32 -1
}

; Returns a new reference to the outputs, a borrowed None if the plan does not fit, or null with an exception set.
define internal ptr @try_plan(ptr %plan, ptr %inputs, ptr %out) noinline #0 {
entry:
  %bad.value = alloca i64
  store i64 0, ptr %bad.value
  %table.address = call ptr @PyTuple_GetItem(ptr %plan, i64 0)
  %table = call ptr @PyLong_AsVoidPtr(ptr %table.address)
  %allocate = call ptr @PyTuple_GetItem(ptr %plan, i64 1)
  %allocates = icmp ne ptr %allocate, @_Py_NoneStruct
  %omitted = icmp eq ptr %out, @_Py_NoneStruct
  %same.kind = icmp eq i1 %allocates, %omitted
  br i1 %same.kind, label %match.inputs, label %miss
match.inputs:
  %header = load %header, ptr %table
  %input.count = extractvalue %header %header, 1
  %output.count = extractvalue %header %header, 2
  %constant.count = extractvalue %header %header, 9
  %array.count = add i64 %input.count, %output.count
  %buffer.count = add i64 %array.count, %constant.count
  %buffers = alloca ptr, i64 %buffer.count
  %spans = alloca %span, i64 %array.count
  %input.layouts = getelementptr %header, ptr %table, i64 1
  %output.layouts = call ptr @match_tuple(ptr %inputs, i64 %input.count, ptr %input.layouts, ptr %buffers, ptr %spans)
  %inputs.differ = icmp eq ptr %output.layouts, null
  br i1 %inputs.differ, label %miss, label %outputs
outputs:
  br i1 %omitted, label %make, label %given
make:
  %made = call ptr @PyObject_CallNoArgs(ptr %allocate)
  %not.made = icmp eq ptr %made, null
  br i1 %not.made, label %raise, label %match.outputs
given:
  call void @Py_IncRef(ptr %out)
  br label %match.outputs
match.outputs:
  %result = phi ptr [%made, %make], [%out, %given]
  %output.buffers = getelementptr ptr, ptr %buffers, i64 %input.count
  %output.spans = getelementptr %span, ptr %spans, i64 %input.count
  %tupled = extractvalue %header %header, 3
  %single = icmp eq i64 %tupled, 0
  br i1 %single, label %one, label %several
one:
  %after.one = call ptr @match_array(ptr %result, ptr %output.layouts, ptr %output.buffers, ptr %output.spans)
  br label %matched
several:
  %after.all = call ptr @match_tuple(ptr %result, i64 %output.count, ptr %output.layouts, ptr %output.buffers, ptr %output.spans)
  br label %matched
matched:
  %after = phi ptr [%after.one, %one], [%after.all, %several]
  %outputs.differ = icmp eq ptr %after, null
  br i1 %outputs.differ, label %drop, label %pairs
pairs:
  %pair = phi i64 [0, %matched], [%pair.next, %unite]
  %pair.count = extractvalue %header %header, 11
  %more.pairs = icmp slt i64 %pair, %pair.count
  br i1 %more.pairs, label %unite, label %separate
unite:
  %pair.list = extractvalue %header %header, 10
  %pair.at = getelementptr [2 x i64], ptr %pair.list, i64 %pair
  %positions = load [2 x i64], ptr %pair.at
  %pair.input = extractvalue [2 x i64] %positions, 0
  %pair.output = extractvalue [2 x i64] %positions, 1
  call void @frame.unite(ptr %spans, i64 %pair.input, i64 %pair.output, i1 true)
  %pair.next = add i64 %pair, 1
  br label %pairs
separate:
  %overlaps = call i1 @frame.overlap(ptr %spans, i64 %input.count, i64 %array.count)
  br i1 %overlaps, label %drop, label %launch
launch:
  %constants = extractvalue %header %header, 8
  %constant.buffers = getelementptr ptr, ptr %buffers, i64 %array.count
  %constant.bytes = mul i64 %constant.count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %constant.buffers, ptr %constants, i64 %constant.bytes, i1 false)
  %status = call i32 @run(ptr %table, ptr %buffers, ptr %bad.value)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %return, label %failed
return:
  ret ptr %result
failed:
  call void @Py_DecRef(ptr %result)
  %fail = call ptr @PyTuple_GetItem(ptr %plan, i64 2)
  %value = load i64, ptr %bad.value
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %fail, ptr @two_ints, i32 %status, i64 %value)
  br label %raise
raise:
  ret ptr null
drop:
  call void @Py_DecRef(ptr %result)
  br label %miss
miss:
  ret ptr @_Py_NoneStruct
}

define ptr @tilewright_replay(ptr %self, ptr %arguments, i64 %three) #0 {
entry:
  %all = load [3 x ptr], ptr %arguments
  %plans = extractvalue [3 x ptr] %all, 0
  %inputs = extractvalue [3 x ptr] %all, 1
  %out = extractvalue [3 x ptr] %all, 2
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %try]
  %count = call i64 @PyList_Size(ptr %plans)
  %more = icmp slt i64 %number, %count
  br i1 %more, label %take, label %none
take:  ; Another thread may change the list at any time, so the plan is owned. What a tuple holds is safe to borrow.
  %plan = call ptr @PySequence_GetItem(ptr %plans, i64 %number)
  %gone = icmp eq ptr %plan, null
  br i1 %gone, label %shrunk, label %try
shrunk:
  call void @PyErr_Clear()
  br label %none
try:
  %result = call ptr @try_plan(ptr %plan, ptr %inputs, ptr %out)
  call void @Py_DecRef(ptr %plan)
  %number.next = add i64 %number, 1
  %missed = icmp eq ptr %result, @_Py_NoneStruct
  br i1 %missed, label %next, label %return
return:
  ret ptr %result
none:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}
