/* Prints a line without flushing it, then waits for the file argv[1]. stdio holds such a line back
 * unless it goes to a terminal. */
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    printf("stdout is a %s\n", isatty(STDOUT_FILENO) ? "terminal" : "pipe or file");
    while (argc > 1 && access(argv[1], F_OK) != 0)
        usleep(5000);
    return 0;
}
