; The operations of arithmetic.py. Each takes a flag to set on overflow.

declare { i64, i1 } @llvm.sadd.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

define internal i64 @size.checked(ptr %overflow, { i64, i1 } %outcome) #0 {
  %before = load i1, ptr %overflow
  %now = extractvalue { i64, i1 } %outcome, 1
  %ever = or i1 %before, %now
  store i1 %ever, ptr %overflow
  %value = extractvalue { i64, i1 } %outcome, 0
  ret i64 %value
}

define internal i64 @size.add(ptr %overflow, i64 %a, i64 %b) #0 {
  %outcome = call { i64, i1 } @llvm.sadd.with.overflow.i64(i64 %a, i64 %b)
  %value = call i64 @size.checked(ptr %overflow, { i64, i1 } %outcome)
  ret i64 %value
}

define internal i64 @size.mul(ptr %overflow, i64 %a, i64 %b) #0 {
  %outcome = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  %value = call i64 @size.checked(ptr %overflow, { i64, i1 } %outcome)
  ret i64 %value
}

; Rounds down. Dividing by 0 or -1, which could trap, is multiplying by it.
define internal i64 @size.div(ptr %overflow, i64 %a, i64 %b) #0 {
entry:
  switch i64 %b, label %divide [i64 0, label %multiply  i64 -1, label %multiply]
multiply:
  %product = call i64 @size.mul(ptr %overflow, i64 %a, i64 %b)
  ret i64 %product
divide:
  %truncated = sdiv i64 %a, %b
  %rest = srem i64 %a, %b
  %inexact = icmp ne i64 %rest, 0
  %signs = xor i64 %a, %b
  %negative = icmp slt i64 %signs, 0
  %too.high = and i1 %inexact, %negative
  %excess = zext i1 %too.high to i64
  %value = sub i64 %truncated, %excess
  ret i64 %value
}

define internal i64 @size.mod(ptr %overflow, i64 %a, i64 %b) #0 {
  %quotient = call i64 @size.div(ptr %overflow, i64 %a, i64 %b)
  %whole = mul i64 %quotient, %b
  %rest = sub i64 %a, %whole
  %by.zero = icmp eq i64 %b, 0
  %value = select i1 %by.zero, i64 0, i64 %rest
  ret i64 %value
}

define internal i64 @size.min(ptr %overflow, i64 %a, i64 %b) #0 {
  %value = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  ret i64 %value
}

define internal i64 @size.max(ptr %overflow, i64 %a, i64 %b) #0 {
  %value = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  ret i64 %value
}

define internal i64 @size.choice(ptr %overflow, i64 %test, i64 %then, i64 %otherwise) #0 {
  %holds = icmp sge i64 %test, 0
  %value = select i1 %holds, i64 %then, i64 %otherwise
  ret i64 %value
}
