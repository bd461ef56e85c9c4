"""A payment: one charge, one order and one receipt, wherever its worker is killed."""

import dramatiq
from django.db import connection

from dramatiq_fence import current_attempt
from examples import provider

from .models import Order


@dramatiq.actor(queue_name="shop", idempotency_key=lambda cart, cents: cart)
def take_payment(cart, cents):
    attempt = current_attempt()
    # The key covers a death between the provider's answer and the step's record.
    charge = attempt.step(
        "charge", provider.call, "/charges", cart=cart, cents=cents, idempotency_key=attempt.key
    )
    # The order, the receipt's message and the job's completion commit together.
    with attempt.transaction(connection):
        order = Order.objects.create(cart=cart, cents=cents, charge=charge["id"])
        attempt.send("receipt", send_receipt.message(order.id))


@dramatiq.actor(queue_name="shop")
def send_receipt(order_id):
    order = Order.objects.get(id=order_id)
    provider.call("/mails", cart=order.cart, cents=order.cents, idempotency_key=current_attempt().key)
