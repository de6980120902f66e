// The sign-in dialog.

import { Failure, login, signIn } from "./api.js";
import { box, button, field, form, make, openDialog, patch, problem, withCommands } from "./dom.js";

/** @param {() => void} onSuccess */
export function askForLogin(onSuccess) {
  const user = make("input", { autocomplete: "username", required: true, value: login.user });
  const password = make("input", { type: "password", autocomplete: "current-password", required: true });
  const submit = make("button", { className: "primary" }, "Sign in");
  const result = box("");
  // A newer try, or closing the dialog, cancels the one that is under way.
  let attempt = new AbortController();

  async function tryLogin() {
    attempt.abort();
    attempt = new AbortController();
    const { signal } = attempt;
    patch(result);
    try {
      await signIn(user.value.trim(), password.value, signal);
      dialog.close();
      onSuccess();
    } catch (error) {
      if (signal.aborted) return;
      const isRefused = error instanceof Failure && error.status === 401;
      patch(result, problem(isRefused ? `The user name or the password is wrong, or this user may not connect. ${error.message}` : error));
      password.select();
    }
  }

  const hint = make("p", { className: "quiet" }, ...withCommands("To make an administrator, run this on the broker's host: `keelmq user add NAME --group mqm`"));
  const buttons = box("buttons", button("Cancel", () => dialog.close()), submit);
  const dialog = openDialog("Sign in", undefined, form("", tryLogin, field("User", user), field("Password", password), result, hint, buttons));
  dialog.addEventListener("close", () => attempt.abort());
}
