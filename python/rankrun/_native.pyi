from pathlib import Path
from typing import final

from typing_extensions import Self

__all__ = ["POOL_VARIABLE", "VERSION", "Environment", "Runtime", "reset_after_fork"]

POOL_VARIABLE: str
VERSION: str

@final
class Environment:
    def __new__(cls, variables: list[tuple[str, str]]) -> Self: ...

@final
class Runtime:
    def __new__(cls, proxy: Path) -> Self: ...
    def fileno(self) -> int: ...
    def take(self) -> list[tuple[int, str, bytes]]: ...
    def start_pool(
        self, task: int, flags: tuple[list[str], list[str]], environment: Environment
    ) -> None: ...
    def start_job(
        self,
        task: int,
        pool: int | None,
        flags: tuple[list[str], list[str]],
        command: list[str],
        environment: Environment,
        inherited: Environment | None,
        streams: tuple[int | bytes | None, int | str | None, int | str | None],
        output_events: bool,
        shows_failures: bool,
    ) -> None: ...
    def is_running(self, task: int) -> bool: ...
    def follow(self, task: int) -> None: ...
    def signal(self, task: int, signal: int) -> None: ...
    def terminate(self, task: int, signal: int) -> None: ...
    def end(self, task: int) -> None: ...

def reset_after_fork() -> None: ...
