"""The `vllm` command, with nothing changed but how long it takes to start.

Nearly all of a small engine's start is spent importing.
"""

import gc
import multiprocessing

if __name__ == "__main__":
    # Importing makes millions of objects and next to no garbage.
    gc.disable()
    from vllm.utils import system_utils

    # On a CPU vLLM spawns its core process, which then imports everything again. It does so to
    # bind OpenMP threads, which these engines do not do. A fork also shares the memory.
    system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")

    import vllm.entrypoints.cli.serve  # noqa: F401 (the bulk of the imports)
    from vllm.entrypoints.cli.main import main

    gc.freeze()
    gc.enable()
    main()
