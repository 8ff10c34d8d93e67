<?xml version='1.0' encoding='utf-8'?>
<testsuites tests="1" failures="0" errors="0" skipped="0">
  <testsuite name="real_models model=small backend=aot_eager steps=2" time="14.6" tests="1" failures="0" errors="0" skipped="0">
    <testcase classname="real_models model=small backend=aot_eager steps=2" name="compile_then_wrap" time="9.7">
      <system-out>pass: Losses, gradients and updates agree with one process in every step, replicas agree, and compiled code ran on every rank.</system-out>
    </testcase>
  </testsuite>
</testsuites>
