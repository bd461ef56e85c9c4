"""The shop's one table."""

from django.db import models


class Order(models.Model):
    """A cart that has been paid for. No constraint keeps a cart from having two: the fence does."""

    id = models.BigAutoField(primary_key=True)
    cart = models.TextField()
    cents = models.IntegerField()
    charge = models.TextField()
