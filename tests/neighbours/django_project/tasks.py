import dramatiq

from tests.support.app import declare_actors
from tests.support.notes import Notes

from .settings import config

declare_actors(dramatiq.get_broker(), Notes(config["folder"]))
