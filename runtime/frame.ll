; The last steps before generated code, from Python or from C: the test for overlap, and the frame of artifact.py.
; Whatever shares a module with an exported kernel has a dot in its name, or a reserved prefix, so that none can clash.

%span = type { i64, i64 }  ; the first address of an array, and the one after its last
%frame = type { ptr, ptr, ptr, ptr, ptr, ptr, i32, i32, i64 }

declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)

; Whether the span of any output meets that of an array before it.
define internal i1 @frame.overlap(ptr %spans, i64 %inputs, i64 %arrays) #0 {
entry:
  br label %outputs
outputs:
  %output = phi i64 [%inputs, %entry], [%output.next, %others]
  %output.next = add i64 %output, 1
  %output.at = getelementptr %span, ptr %spans, i64 %output
  %more.outputs = icmp slt i64 %output, %arrays
  br i1 %more.outputs, label %others, label %apart
others:
  %other = phi i64 [0, %outputs], [%other.next, %compare]
  %more.others = icmp slt i64 %other, %output
  br i1 %more.others, label %compare, label %outputs
compare:
  %other.at = getelementptr %span, ptr %spans, i64 %other
  %a = load %span, ptr %output.at
  %b = load %span, ptr %other.at
  %a.low = extractvalue %span %a, 0
  %a.high = extractvalue %span %a, 1
  %b.low = extractvalue %span %b, 0
  %b.high = extractvalue %span %b, 1
  %low = call i64 @llvm.umax.i64(i64 %a.low, i64 %b.low)
  %high = call i64 @llvm.umin.i64(i64 %a.high, i64 %b.high)
  %meet = icmp ult i64 %low, %high
  %other.next = add i64 %other, 1
  br i1 %meet, label %together, label %others
together:
  ret i1 true
apart:
  ret i1 false
}

; If `allowed` and the two start together, the output's span stands for both, since the kernel may update it in place.
define internal void @frame.unite(ptr %spans, i64 %input, i64 %output, i1 %allowed) #0 {
  %input.at = getelementptr %span, ptr %spans, i64 %input
  %output.at = getelementptr %span, ptr %spans, i64 %output
  %read = load %span, ptr %input.at
  %read.low = extractvalue %span %read, 0
  %written.low = load i64, ptr %output.at
  %together = icmp eq i64 %read.low, %written.low
  %same = and i1 %allowed, %together
  %left = select i1 %same, %span zeroinitializer, %span %read
  store %span %left, ptr %input.at
  ret void
}

define internal i32 @frame.enter(ptr %kernel, ptr %buffers, ptr %sizes, ptr %strides, ptr %scratch, ptr %parallel_for, ptr %pool, ptr %bad.value) #0 {
  %frame = alloca %frame
  %frame.0 = insertvalue %frame poison, ptr %buffers, 0
  %frame.1 = insertvalue %frame %frame.0, ptr %sizes, 1
  %frame.2 = insertvalue %frame %frame.1, ptr %strides, 2
  %frame.3 = insertvalue %frame %frame.2, ptr %scratch, 3
  %frame.4 = insertvalue %frame %frame.3, ptr %parallel_for, 4
  %frame.5 = insertvalue %frame %frame.4, ptr %pool, 5
  %bytes = ptrtoint ptr getelementptr (%frame, ptr null, i64 1) to i32
  %frame.6 = insertvalue %frame %frame.5, i32 $version, 6
  %frame.7 = insertvalue %frame %frame.6, i32 %bytes, 7
  %frame.8 = insertvalue %frame %frame.7, i64 0, 8
  store %frame %frame.8, ptr %frame
  %status = call i32 %kernel(ptr %frame) noinline
  %value.at = getelementptr %frame, ptr %frame, i64 0, i32 8
  %value = load i64, ptr %value.at
  store i64 %value, ptr %bad.value
  ret i32 %status
}
