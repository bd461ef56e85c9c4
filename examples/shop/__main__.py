"""Pays for five carts, each with a double click."""

import os
import uuid

import django
from django.core.management import call_command

from examples.launch import require_servers, running


def main():
    require_servers()
    os.environ["DJANGO_SETTINGS_MODULE"] = "examples.shop.settings"
    django.setup()
    call_command("migrate", run_syncdb=True, verbosity=0)

    from .models import Order
    from .tasks import take_payment

    carts = [f"cart-{uuid.uuid4().hex[:8]}" for _ in range(5)]
    with running("django_dramatiq.setup", "examples.shop.tasks") as (provider, wait_until):
        for cart in carts:
            take_payment.send(cart, 4200)
            take_payment.send(cart, 4200)
        wait_until(lambda: all(provider.calls_to("/mails", cart=cart) for cart in carts))

    charges, receipts = len(provider.calls_to("/charges")), len(provider.calls_to("/mails"))
    orders = Order.objects.filter(cart__in=carts).count()
    print(f"{2 * len(carts)} clicks: {charges} charges, {orders} orders, {receipts} receipts")


if __name__ == "__main__":
    main()
