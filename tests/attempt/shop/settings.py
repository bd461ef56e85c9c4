import os

from tests.support.servers import HOST

INSTALLED_APPS = ["tests.attempt.shop"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {
    "default": {
        "ENGINE": f"django.db.backends.{os.environ['SHOP_ENGINE']}",
        "NAME": "shop",
        "USER": "postgres",
        "HOST": HOST,
        "PORT": os.environ["SHOP_PORT"],
    }
}
