#!/bin/sh
# Runs a compiler command and keeps its output beside the object, as OBJECT.log, for tools/audit.py.
# The routine lines of ptxas's report stay off the screen.
previous=
for argument; do
  [ "$previous" = -o ] && log="$argument.log"
  previous=$argument
done
"$@" >"$log" 2>&1
status=$?
grep -Ev '^ptxas info *: ([0-9]+ bytes gmem|Compil|Function properties|Used )|, 0 bytes spill stores, 0 bytes' "$log" >&2
exit $status
