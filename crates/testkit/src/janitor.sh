# shellcheck shell=bash
# janitor.sh SITE TESTBED: once stdin closes, removes all that the test at SITE made.
# Being a process of its own, it does so even when the test is killed.

read -r _
[[ ! -d $1/testbed-bed ]] || TESTBED_ROOT=$1 TESTBED=bed "$2" down
while marked=$(grep -lszxF "TEST_SITE=$1" /proc/[0-9]*/environ | cut -d/ -f3) && [[ $marked ]]; do
    xargs kill -KILL <<<"$marked" 2>/dev/null
done
chmod -R u+rwX "$1"
rm -rf --one-file-system "$1"
