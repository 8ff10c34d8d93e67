<?xml version='1.0' encoding='utf-8'?>
<testsuites tests="11" failures="1" errors="0" skipped="0">
  <testsuite name="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" time="25.9" tests="11" failures="1" errors="0" skipped="0">
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="compile_then_wrap" time="6.4">
      <failure message="mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.">mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.</failure>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="wrap_then_compile" time="1.6">
      <system-out>mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="compile_in_place" time="1.1">
      <system-out>mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="per_block" time="1.1">
      <system-out>pass: Losses, gradients and updates agree with one process in every step, replicas agree, and compiled code ran on every rank.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="compiled_twice" time="1.5">
      <system-out>mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="bypassed_wrapper" time="1.2">
      <system-out>mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed, and the replicas differ; it is wrong without compile too.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="sequential_wrap_then_compile" time="1.1">
      <system-out>not_compiled: The numbers agree, but no compiled graph ran in the training steps on ranks 0, 1.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="sequential_compile_then_wrap" time="1.0">
      <system-out>pass: Losses, gradients and updates agree with one process in every step, replicas agree, and compiled code ran on every rank.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="fullgraph_outside" time="1.0">
      <system-out>error: Only with compile, rank 0 raised Unsupported: Unsupported method call.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="fullgraph_inside" time="1.5">
      <system-out>mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.</system-out>
    </testcase>
    <testcase classname="ddp model=wrong:workload backend=eager variant_backend=eager steps=1" name="checkpoint_keys" time="1.5">
      <system-out>mismatch: At step 1 on rank 0, the loss is off by 7.4e-04 where 5.0e-05 is allowed; it is right without compile.</system-out>
    </testcase>
  </testsuite>
</testsuites>
