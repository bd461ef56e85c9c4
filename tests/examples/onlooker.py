"""A module for the `dramatiq` command that logs when each run begins and ends, and does nothing else."""

import json
import os

import dramatiq


class Onlooker(dramatiq.Middleware):
    def before_process_message(self, broker, message):
        self.log("begins", message)

    def after_process_message(self, broker, message, **outcome):
        self.log("ends", message)

    after_skip_message = after_process_message

    def log(self, what, message):
        # Straight to the file: a line that went through the command's log pipe could be lost in a kill.
        run = [what, os.getpid(), message.message_id, message.actor_name, message.args[0]]
        os.write(1, f"\nRUN {json.dumps(run)}\n".encode())


dramatiq.get_broker().add_middleware(Onlooker())
