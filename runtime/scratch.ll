; Scratch memory, kept between calls and shared by all kernels, so that it stays mapped and in cache.
; A block starts with 64 bytes that hold its capacity. Each running call has its own; idle ones wait in slots.

@tilewright1_idle_scratch = weak global [64 x ptr] zeroinitializer, align 64

declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)

define internal ptr @scratch.take_idle() #0 {
entry:
  br label %look
look:
  %number = phi i64 [0, %entry], [%number.next, %next]
  %slot = getelementptr ptr, ptr @tilewright1_idle_scratch, i64 %number
  %seen = load atomic ptr, ptr %slot monotonic, align 8
  %vacant = icmp eq ptr %seen, null
  br i1 %vacant, label %next, label %take
take:
  %block = atomicrmw xchg ptr %slot, ptr null acquire
  %lost = icmp eq ptr %block, null
  br i1 %lost, label %next, label %found
next:
  %number.next = add i64 %number, 1
  %again = icmp ult i64 %number.next, 64
  br i1 %again, label %look, label %none
found:
  ret ptr %block
none:
  ret ptr null
}

; Returns `bytes` aligned to 64, or null.
define weak ptr @tilewright1_take_scratch(i64 %bytes) #0 {
entry:
  %fresh.at = alloca ptr
  %idle = call ptr @scratch.take_idle()
  %none = icmp eq ptr %idle, null
  br i1 %none, label %allocate, label %measure
measure:
  %capacity = load i64, ptr %idle
  %fits = icmp uge i64 %capacity, %bytes
  br i1 %fits, label %ready, label %allocate
allocate:
  call void @free(ptr %idle)
  %total = add i64 %bytes, 64
  %error = call i32 @posix_memalign(ptr %fresh.at, i64 64, i64 %total)
  %granted = icmp eq i32 %error, 0
  br i1 %granted, label %label, label %refused
label:
  %fresh = load ptr, ptr %fresh.at
  store i64 %bytes, ptr %fresh
  br label %ready
ready:
  %block = phi ptr [%idle, %measure], [%fresh, %label]
  %scratch = getelementptr i8, ptr %block, i64 64
  ret ptr %scratch
refused:
  ret ptr null
}

define weak void @tilewright1_return_scratch(ptr %scratch) #0 {
entry:
  %block = getelementptr i8, ptr %scratch, i64 -64
  br label %offer
offer:
  %number = phi i64 [0, %entry], [%number.next, %next]
  %slot = getelementptr ptr, ptr @tilewright1_idle_scratch, i64 %number
  %swap = cmpxchg ptr %slot, ptr null, ptr %block release monotonic
  %kept = extractvalue { ptr, i1 } %swap, 1
  br i1 %kept, label %return, label %next
next:
  %number.next = add i64 %number, 1
  %again = icmp ult i64 %number.next, 64
  br i1 %again, label %offer, label %full
full:
  call void @free(ptr %block)
  br label %return
return:
  ret void
}

define weak void @tilewright1_free_scratch() #0 {
entry:
  br label %next
next:
  %block = call ptr @scratch.take_idle()
  call void @free(ptr %block)
  %none = icmp eq ptr %block, null
  br i1 %none, label %return, label %next
return:
  ret void
}
