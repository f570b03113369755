; The pool of threads that runs a table. pool.py and table.py lay out the same structures.
;
; Each worker has a stream, on which one entry at a time is open. A stream numbers its programs on
; and on, across entries and calls, so no counter is ever reset, and a thread that comes late finds
; nothing to claim. The open programs are divided among the stream's slots, in consecutive runs. A
; thread empties its own slot, and then the others. Whoever finishes the last program of an entry
; opens the entries that waited for it.
;
; A thread touches the table only while it holds a claim or opens entries, when the call cannot end.
; So the caller never waits for the other threads to arrive, or to leave.

%Table = type {
  ptr,  ; 0 start: an entry whose successors need nothing else
  ptr,  ; 1 patches
  i64,  ; 2 patch count
  ptr,  ; 3 stop: the i32 that cuts the call short
  i64   ; 4 timed: whether entries note their times
}

; Before a call, the word at `target` becomes the word at `origin`, plus `offset`.
%Patch = type { ptr, ptr, i64 }

%Entry = type {
  ptr,  ; 0 kernel, or null for the entry that ends the call
  ptr,  ; 1 arguments
  i64,  ; 2 programs
  i64,  ; 3 stream, by number
  i64,  ; 4 needs: how many entries it waits for
  i64,  ; 5 arrived: how many of those have finished
  ptr,  ; 6 successors: an array of entries
  i64,  ; 7 successor count
  i64,  ; 8 started, in nanoseconds
  i64   ; 9 ended
}

%Pool = type {
  ptr,  ; 0 table
  ptr,  ; 1 threads, of which the first is the caller
  ptr,  ; 2 streams
  i64,  ; 3 sleepers
  i64,  ; 4 claim shift: a claim takes the slot's rest, divided by two to this power
  i64,  ; 5 spin: the nanoseconds before an idle thread sleeps
  i64   ; 6 clock, as clock_gettime numbers it
}

; Streams, threads and slots take 128 bytes each, so that no two share a cache line.
%Stream = type {
  i64,  ; 0 begin: the first program of the open entry
  i64,  ; 1 end
  i64,  ; 2 done: how many programs have ever finished
  ptr,  ; 3 entry
  ptr,  ; 4 slots
  i64,  ; 5 slot count
  ptr,  ; 6 threads: those that may serve it
  i64,  ; 7 thread count
  i64,  ; 8 first: the position among them of its own first thread
  [7 x i64]
}

%Thread = type {
  ptr,  ; 0 pool
  i64,  ; 1 leave
  i64,  ; 2 asleep
  ptr,  ; 3 lock, on which it sleeps
  ptr,  ; 4 scratch
  ptr,  ; 5 streams: those that it may serve
  i64,  ; 6 stream count
  i64,  ; 7 home: the position among them of its own
  i64,  ; 8 slot: its position among that stream's threads
  [7 x i64]
}

; The first program that has not been claimed, unless the slot's run begins later.
%Slot = type { i64, [15 x i64] }

declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @clock_gettime(i32, ptr)

; Runs the table, as the pool's first thread.
define void @run(ptr %pool, ptr %table) {
entry:
  %patches.at = getelementptr %Table, ptr %table, i64 0, i32 1
  %patches = load ptr, ptr %patches.at
  %count.at = getelementptr %Table, ptr %table, i64 0, i32 2
  %count = load i64, ptr %count.at
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %patch]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %patch, label %begin
patch:
  %target.at = getelementptr %Patch, ptr %patches, i64 %i, i32 0
  %origin.at = getelementptr %Patch, ptr %patches, i64 %i, i32 1
  %offset.at = getelementptr %Patch, ptr %patches, i64 %i, i32 2
  %target = load ptr, ptr %target.at
  %origin = load ptr, ptr %origin.at
  %offset = load i64, ptr %offset.at
  %base = load i64, ptr %origin
  %address = add i64 %base, %offset
  store i64 %address, ptr %target
  %i.next = add i64 %i, 1
  br label %next
begin:
  store ptr %table, ptr %pool
  %thread.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %thread = load ptr, ptr %thread.at
  %leave = getelementptr %Thread, ptr %thread, i64 0, i32 1
  store atomic i64 0, ptr %leave monotonic, align 8
  %start = load ptr, ptr %table
  call void @release(ptr %thread, ptr %start)
  call void @serve(ptr %thread)
  ret void
}

; Works and waits in turn, until the thread is dismissed.
define void @serve(ptr %thread) {
entry:
  %mode = call i64 @reset_float_mode()
  %leave.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %streams.at = getelementptr %Thread, ptr %thread, i64 0, i32 5
  %count.at = getelementptr %Thread, ptr %thread, i64 0, i32 6
  %home.at = getelementptr %Thread, ptr %thread, i64 0, i32 7
  %streams = load ptr, ptr %streams.at
  %count = load i64, ptr %count.at
  %home = load i64, ptr %home.at
  %own = getelementptr %Stream, ptr %streams, i64 %home
  br label %again
again:
  ; While its own stream has work, a thread reads nothing that the other workers write.
  %busy = call i1 @work(ptr %thread, ptr %own)
  br i1 %busy, label %again, label %check
check:
  %leave = load atomic i64, ptr %leave.at acquire, align 8
  %stays = icmp eq i64 %leave, 0
  br i1 %stays, label %survey, label %end
survey:
  %seen = call i64 @progress(ptr %thread)
  br label %try
try:
  %i = phi i64 [%home, %survey], [%i.next, %advance]
  %stream = getelementptr %Stream, ptr %streams, i64 %i
  %worked = call i1 @work(ptr %thread, ptr %stream)
  br i1 %worked, label %again, label %advance
advance:
  %i.next = call i64 @following(i64 %i, i64 %count)
  %around = icmp eq i64 %i.next, %home
  br i1 %around, label %idle, label %try
idle:
  call void @wait(ptr %thread, i64 %seen)
  br label %again
end:
  call void @set_float_mode(i64 %mode)
  ret void
}

define void @dismiss(ptr %thread) {
  %leave = getelementptr %Thread, ptr %thread, i64 0, i32 1
  store atomic i64 1, ptr %leave seq_cst, align 8
  call i1 @wake(ptr %thread)
  ret void
}

; Empties one slot of the stream's open entry. Gives whether there was anything to claim.
define internal i1 @work(ptr %thread, ptr %stream) {
entry:
  ; If a later entry is opened between these loads, `begin` is no less than `end`.
  %end.at = getelementptr %Stream, ptr %stream, i64 0, i32 1
  %done.at = getelementptr %Stream, ptr %stream, i64 0, i32 2
  %end = load atomic i64, ptr %end.at acquire, align 8
  %begin = load atomic i64, ptr %stream monotonic, align 8
  %done = load atomic i64, ptr %done.at monotonic, align 8
  %reached = call i64 @llvm.umax.i64(i64 %begin, i64 %done)
  %is_open = icmp ult i64 %reached, %end
  br i1 %is_open, label %divide, label %nothing
divide:
  %slots.at = getelementptr %Stream, ptr %stream, i64 0, i32 4
  %count.at = getelementptr %Stream, ptr %stream, i64 0, i32 5
  %position.at = getelementptr %Thread, ptr %thread, i64 0, i32 8
  %slots = load ptr, ptr %slots.at
  %count = load i64, ptr %count.at
  %position = load i64, ptr %position.at
  %own = urem i64 %position, %count
  %programs = sub i64 %end, %begin
  %share = udiv i64 %programs, %count
  %extra = urem i64 %programs, %count
  br label %try
try:
  %i = phi i64 [%own, %divide], [%i.next, %advance]
  %shares = mul i64 %i, %share
  %extras = call i64 @llvm.umin.i64(i64 %i, i64 %extra)
  %before = add i64 %shares, %extras
  %first = add i64 %begin, %before
  %has_extra = icmp ult i64 %i, %extra
  %one_more = zext i1 %has_extra to i64
  %length = add i64 %share, %one_more
  %last = add i64 %first, %length
  %slot = getelementptr %Slot, ptr %slots, i64 %i
  %ran = call i64 @drain(ptr %thread, ptr %stream, ptr %slot, i64 %first, i64 %last)
  %is_empty = icmp eq i64 %ran, 0
  br i1 %is_empty, label %advance, label %report
advance:
  %i.next = call i64 @following(i64 %i, i64 %count)
  %around = icmp eq i64 %i.next, %own
  br i1 %around, label %nothing, label %try
report:
  %earlier = atomicrmw add ptr %done.at, i64 %ran acq_rel
  %total = add i64 %earlier, %ran
  %is_last = icmp eq i64 %total, %end
  br i1 %is_last, label %finish, label %worked
finish:
  %entry.at = getelementptr %Stream, ptr %stream, i64 0, i32 3
  %finished = load ptr, ptr %entry.at
  call void @note_time(ptr %thread, ptr %finished)
  call void @release(ptr %thread, ptr %finished)
  br label %worked
worked:
  ret i1 true
nothing:
  ret i1 false
}

; Claims and runs the slot's programs in [first, last), until none is left. Gives how many it ran.
; Claims shrink towards the end, so that a thread that runs out of work finds some to take.
define internal i64 @drain(ptr %thread, ptr %stream, ptr %slot, i64 %first, i64 %last) {
entry:
  %pool = load ptr, ptr %thread
  %shift.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  br label %look
look:
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.next, %claimed], [%ran.next, %call]
  %seen = load atomic i64, ptr %slot monotonic, align 8
  %from = call i64 @llvm.umax.i64(i64 %seen, i64 %first)
  %any = icmp ult i64 %from, %last
  br i1 %any, label %claim, label %end
claim:
  %shift = load i64, ptr %shift.at
  %rest = sub i64 %last, %from
  %part = lshr i64 %rest, %shift
  %some = call i64 @llvm.umax.i64(i64 %part, i64 1)
  ; The limit keeps `stop` from waiting long for a kernel that does not read it.
  %count = call i64 @llvm.umin.i64(i64 %some, i64 64)
  %to = add i64 %from, %count
  %outcome = cmpxchg ptr %slot, i64 %seen, i64 %to monotonic monotonic
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %claimed, label %look
claimed:
  %ran.next = add i64 %ran, %count
  %table = load ptr, ptr %pool
  %stop.at = getelementptr %Table, ptr %table, i64 0, i32 3
  %stop = load ptr, ptr %stop.at
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %goes_on = icmp eq i32 %stopped, 0
  br i1 %goes_on, label %call, label %look
call:
  %begin = load atomic i64, ptr %stream monotonic, align 8
  %entry.at = getelementptr %Stream, ptr %stream, i64 0, i32 3
  %open = load ptr, ptr %entry.at
  %kernel = load ptr, ptr %open
  %arguments.at = getelementptr %Entry, ptr %open, i64 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  %scratch.at = getelementptr %Thread, ptr %thread, i64 0, i32 4
  %scratch = load ptr, ptr %scratch.at
  %low = sub i64 %from, %begin
  %high = sub i64 %to, %begin
  call void @note_time(ptr %thread, ptr %open)
  call void %kernel(ptr %arguments, i64 %low, i64 %high, ptr %scratch, ptr %stop)
  br label %look
end:
  ret i64 %ran
}

; Tells each successor that this entry has finished, and opens those that wait for no other.
define internal void @release(ptr %thread, ptr %finished) {
entry:
  %successors.at = getelementptr %Entry, ptr %finished, i64 0, i32 6
  %count.at = getelementptr %Entry, ptr %finished, i64 0, i32 7
  %successors = load ptr, ptr %successors.at
  %count = load i64, ptr %count.at
  br label %tell
tell:
  %i = phi i64 [0, %entry], [%i.next, %advance]
  %successor.at = getelementptr ptr, ptr %successors, i64 %i
  %successor = load ptr, ptr %successor.at
  %needs.at = getelementptr %Entry, ptr %successor, i64 0, i32 4
  %needs = load i64, ptr %needs.at
  %is_only = icmp eq i64 %needs, 1
  br i1 %is_only, label %ready, label %arrive
arrive:
  %arrived.at = getelementptr %Entry, ptr %successor, i64 0, i32 5
  %earlier = atomicrmw add ptr %arrived.at, i64 1 acq_rel
  %arrived = add i64 %earlier, 1
  %is_last = icmp eq i64 %arrived, %needs
  br i1 %is_last, label %rearm, label %advance
rearm:
  store atomic i64 0, ptr %arrived.at monotonic, align 8
  br label %ready
ready:
  call void @open(ptr %thread, ptr %successor)
  br label %advance
advance:
  %i.next = add i64 %i, 1
  %more = icmp ult i64 %i.next, %count
  br i1 %more, label %tell, label %end
end:
  ret void
}

; Offers the entry's programs, and wakes as many threads as can have one.
define internal void @open(ptr %thread, ptr %ready) {
entry:
  %pool = load ptr, ptr %thread
  %kernel = load ptr, ptr %ready
  %is_end = icmp eq ptr %kernel, null
  br i1 %is_end, label %end_call, label %offer
end_call:
  %caller.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %caller = load ptr, ptr %caller.at
  call void @dismiss(ptr %caller)
  ret void
offer:
  %programs.at = getelementptr %Entry, ptr %ready, i64 0, i32 2
  %number.at = getelementptr %Entry, ptr %ready, i64 0, i32 3
  %streams.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %programs = load i64, ptr %programs.at
  %number = load i64, ptr %number.at
  %streams = load ptr, ptr %streams.at
  %stream = getelementptr %Stream, ptr %streams, i64 %number
  %end.at = getelementptr %Stream, ptr %stream, i64 0, i32 1
  %entry.at = getelementptr %Stream, ptr %stream, i64 0, i32 3
  %begin = load atomic i64, ptr %end.at monotonic, align 8
  %end = add i64 %begin, %programs
  store ptr %ready, ptr %entry.at
  store atomic i64 %begin, ptr %stream monotonic, align 8
  store atomic i64 %end, ptr %end.at seq_cst, align 8
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %all_awake = icmp eq i64 %sleepers, 0
  br i1 %all_awake, label %done, label %rouse
rouse:
  ; On its own stream, this thread takes one program itself.
  %served.at = getelementptr %Thread, ptr %thread, i64 0, i32 5
  %home.at = getelementptr %Thread, ptr %thread, i64 0, i32 7
  %served = load ptr, ptr %served.at
  %home = load i64, ptr %home.at
  %own = getelementptr %Stream, ptr %served, i64 %home
  %is_own = icmp eq ptr %own, %stream
  %kept = zext i1 %is_own to i64
  %wanted = sub i64 %programs, %kept
  call void @wake_for(ptr %stream, i64 %wanted)
  br label %done
done:
  ret void
}

; Wakes up to `wanted` of the threads that may serve the stream, its own first.
define internal void @wake_for(ptr %stream, i64 %wanted) {
entry:
  %threads.at = getelementptr %Stream, ptr %stream, i64 0, i32 6
  %count.at = getelementptr %Stream, ptr %stream, i64 0, i32 7
  %first.at = getelementptr %Stream, ptr %stream, i64 0, i32 8
  %threads = load ptr, ptr %threads.at
  %count = load i64, ptr %count.at
  %first = load i64, ptr %first.at
  br label %next
next:
  %i = phi i64 [%first, %entry], [%i.next, %try]
  %left = phi i64 [%wanted, %entry], [%left.next, %try]
  %enough = icmp eq i64 %left, 0
  br i1 %enough, label %end, label %try
try:
  %thread = getelementptr %Thread, ptr %threads, i64 %i
  %woke = call i1 @wake(ptr %thread)
  %woken = zext i1 %woke to i64
  %left.next = sub i64 %left, %woken
  %i.next = call i64 @following(i64 %i, i64 %count)
  %around = icmp eq i64 %i.next, %first
  br i1 %around, label %end, label %next
end:
  ret void
}

; Gives whether the thread was asleep. Whoever clears `asleep` releases the lock, once.
define internal i1 @wake(ptr %thread) {
entry:
  %asleep.at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %may_sleep = icmp ne i64 %asleep, 0
  br i1 %may_sleep, label %clear, label %awake
clear:
  %was = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %slept = icmp ne i64 %was, 0
  br i1 %slept, label %signal, label %awake
signal:
  %pool = load ptr, ptr %thread
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 3
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  %lock.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  ret i1 true
awake:
  ret i1 false
}

; Returns once there may be something to do. It spins for a while, and then sleeps.
define internal void @wait(ptr %thread, i64 %seen) {
entry:
  %pool = load ptr, ptr %thread
  %spin.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %spin = load i64, ptr %spin.at
  br label %look
look:
  %turn = phi i64 [1, %entry], [%turn.next, %rest], [%turn.next, %time]
  %deadline = phi i64 [-1, %entry], [%deadline, %rest], [%deadline.next, %time]
  %news = call i1 @has_news(ptr %thread, i64 %seen)
  br i1 %news, label %end, label %rest
rest:
  call void @relax()
  %turn.next = add i64 %turn, 1
  %phase = and i64 %turn, 31
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %time, label %look
time:
  %now = call i64 @now(ptr %pool)
  %limit = add i64 %now, %spin
  %deadline.next = call i64 @llvm.umin.i64(i64 %deadline, i64 %limit)
  %is_early = icmp ult i64 %now, %deadline.next
  br i1 %is_early, label %look, label %announce
announce:
  ; Either this thread sees the news, or whoever brings it sees that this thread sleeps.
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %asleep = getelementptr %Thread, ptr %thread, i64 0, i32 2
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %late = call i1 @has_news(ptr %thread, i64 %seen)
  br i1 %late, label %cancel, label %sleep
cancel:
  call i1 @wake(ptr %thread)
  br label %sleep
sleep:
  %lock.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %lock = load ptr, ptr %lock.at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %end
end:
  ret void
}

define internal i1 @has_news(ptr %thread, i64 %seen) {
  %leave.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %leave = load atomic i64, ptr %leave.at seq_cst, align 8
  %leaves = icmp ne i64 %leave, 0
  %progress = call i64 @progress(ptr %thread)
  %moved = icmp ne i64 %progress, %seen
  %news = or i1 %leaves, %moved
  ret i1 %news
}

; How many programs have ever been offered on the streams that the thread may serve.
define internal i64 @progress(ptr %thread) {
entry:
  %streams.at = getelementptr %Thread, ptr %thread, i64 0, i32 5
  %count.at = getelementptr %Thread, ptr %thread, i64 0, i32 6
  %streams = load ptr, ptr %streams.at
  %count = load i64, ptr %count.at
  br label %add
add:
  %i = phi i64 [0, %entry], [%i.next, %add]
  %sum = phi i64 [0, %entry], [%sum.next, %add]
  %end.at = getelementptr %Stream, ptr %streams, i64 %i, i32 1
  %end = load atomic i64, ptr %end.at seq_cst, align 8
  %sum.next = add i64 %sum, %end
  %i.next = add i64 %i, 1
  %more = icmp ult i64 %i.next, %count
  br i1 %more, label %add, label %done
done:
  ret i64 %sum.next
}

; In a timed call, widens the entry's span of time to include this moment.
define internal void @note_time(ptr %thread, ptr %open) {
entry:
  %pool = load ptr, ptr %thread
  %table = load ptr, ptr %pool
  %timed.at = getelementptr %Table, ptr %table, i64 0, i32 4
  %timed = load i64, ptr %timed.at
  %is_timed = icmp ne i64 %timed, 0
  br i1 %is_timed, label %note, label %end
note:
  %now = call i64 @now(ptr %pool)
  %started = getelementptr %Entry, ptr %open, i64 0, i32 8
  %ended = getelementptr %Entry, ptr %open, i64 0, i32 9
  atomicrmw umin ptr %started, i64 %now monotonic
  atomicrmw umax ptr %ended, i64 %now monotonic
  br label %end
end:
  ret void
}

define internal i64 @now(ptr %pool) {
  %time = alloca { i64, i64 }
  %clock.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %clock = load i64, ptr %clock.at
  %number = trunc i64 %clock to i32
  call i32 @clock_gettime(i32 %number, ptr %time)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; The position after `i`, in a ring of `count`.
define internal i64 @following(i64 %i, i64 %count) {
  %next = add i64 %i, 1
  %wraps = icmp eq i64 %next, %count
  %position = select i1 %wraps, i64 0, i64 %next
  ret i64 %position
}
