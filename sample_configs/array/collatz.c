/* Each task finds the longest Collatz chain that begins in its own range.
 *
 *     cc -O2 -o collatz collatz.c && qsubarray ./collatz
 */
#include <stdio.h>

enum { TASK_COUNT = 10, RANGE_SIZE = 10000 };

static int count_steps(unsigned long long n)
{
    int count = 0;
    for (; n > 1; count++)
        n = n % 2 ? 3 * n + 1 : n / 2;
    return count;
}

int main(void)
{
    int index;
    printf("TUTHPCLIB4D:submit:%d\n", TASK_COUNT);
    fflush(stdout);
    if (scanf("%d", &index) != 1)
        return 1;
    if (index < 0)
        return 0;

    int best = index * RANGE_SIZE + 1;
    for (int n = best; n <= (index + 1) * RANGE_SIZE; n++)
        if (count_steps(n) > count_steps(best))
            best = n;
    printf("%d takes %d steps\n", best, count_steps(best));
    return 0;
}
