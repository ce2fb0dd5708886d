"""From Python calls to graphs: conversion, tracing, and the `op` decorator."""
