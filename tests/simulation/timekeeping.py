"""The simulator's driver for a member's count of steady time."""

from shardkv_proto.cluster.clock import DELAY_S_MAX
from tests.simulation.world import ROUTERS


def keep_time(process, steady, read, find_controller):
    """One call at a time, as in production, for as long as the process lives."""
    world, life = process.world, process.life

    def ask():
        controller, waiting = find_controller(), [steady.clock.now()]

        def finish(answer):
            if waiting and life == process.life:
                asked_at = waiting.pop()
                if answer:
                    steady.take(answer, asked_at)
                process.later(steady.pause_s if answer else 0.1, ask)

        def serve(reading):
            answer = controller.core.sync_clock(reading, controller.clock.now())
            world.send(ROUTERS, process.name, process.deliver, finish, answer)

        is_there = controller and controller.running
        if is_there:
            world.send(process.name, ROUTERS, controller.deliver, serve, read(), repeatable=False)
        process.later(2 * DELAY_S_MAX if is_there else 0, finish, None)

    process.later(0, ask)
