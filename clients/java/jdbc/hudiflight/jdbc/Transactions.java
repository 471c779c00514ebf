package hudiflight.jdbc;

import java.sql.Connection;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.Locale;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * A connection's commit mode, carried out with BEGIN, COMMIT and ROLLBACK.
 *
 * <p>The server commits any statement that is outside a transaction. So in manual mode, none is
 * sent unless a transaction is known to be open. That includes noticing a program's own COMMIT.
 */
final class Transactions {
  /** Sends a statement to the server. */
  interface Execution<T> {
    T run() throws SQLException;
  }

  private enum State {
    NONE,
    OPEN,
    /** A commit or rollback has failed in a way that may have ended the transaction. */
    UNKNOWN
  }

  private static final Pattern FIRST_WORD =
      Pattern.compile("(?sU)(?:[\\s\\x1c-\\x1f]|--[^\\n]*|/\\*.*?\\*/)*+(\\w*)");
  private static final Set<String> BEGINNING = Set.of("begin", "start");
  private static final Set<String> ENDING = Set.of("commit", "end", "rollback", "abort");
  /** The errors after which the transaction is surely still the connection's. */
  private static final Set<String> REFUSALS =
      Set.of(Errors.CONFLICT, "invalid_request", "unsupported");

  private static final String INVALID_STATE = "25000";

  private final Connection arrow;
  private volatile boolean autoCommit = true;
  private State state = State.NONE;

  Transactions(Connection arrow) {
    this.arrow = arrow;
  }

  boolean getAutoCommit() {
    return autoCommit;
  }

  synchronized void setAutoCommit(boolean wanted) throws SQLException {
    if (wanted && !autoCommit) {
      commit();
    }
    autoCommit = wanted;
  }

  synchronized void commit() throws SQLException {
    requireManualMode("commit");
    try {
      if (state != State.NONE) {
        send("COMMIT");
      }
    } catch (SQLException error) {
      // After any other error the outcome is unknown, and the program may repeat the commit.
      if (Errors.code(error).equals(Errors.CONFLICT)) {
        rollBackAfter(error);
      }
      throw error;
    }
  }

  /** It is always sent, since a BEGIN whose answer was lost may have opened a transaction. */
  synchronized void rollback() throws SQLException {
    requireManualMode("rollback");
    send("ROLLBACK");
  }

  /** Runs a statement, in a transaction if the mode asks for one. */
  synchronized <T> T execute(String sql, Execution<T> execution) throws SQLException {
    String word = firstWord(sql);
    if (ENDING.contains(word)) {
      return end(execution);
    }
    if (state == State.UNKNOWN) {
      throw new SQLException(
          "the last commit or rollback has failed; repeat it, or roll back", INVALID_STATE);
    }
    if (BEGINNING.contains(word)) {
      T result = execution.run();
      state = State.OPEN;
      return result;
    }
    if (!autoCommit && state == State.NONE) {
      send("BEGIN");
    }
    return execution.run();
  }

  private <T> T end(Execution<T> execution) throws SQLException {
    State before = state;
    state = State.UNKNOWN;
    try {
      T result = execution.run();
      state = State.NONE;
      return result;
    } catch (SQLException error) {
      if (before == State.NONE || REFUSALS.contains(Errors.code(error))) {
        state = before;
      }
      throw error;
    }
  }

  private void rollBackAfter(SQLException conflict) {
    try {
      send("ROLLBACK");
    } catch (SQLException error) {
      conflict.addSuppressed(error);
    }
  }

  private void send(String sql) throws SQLException {
    try (Statement statement = arrow.createStatement()) {
      execute(sql, () -> statement.executeUpdate(sql));
    }
  }

  private void requireManualMode(String method) throws SQLException {
    if (autoCommit) {
      throw new SQLException(
          method + "() has no effect in auto-commit mode; call setAutoCommit(false) first",
          INVALID_STATE);
    }
  }

  private static String firstWord(String sql) {
    Matcher matcher = FIRST_WORD.matcher(sql);
    return matcher.lookingAt() ? matcher.group(1).toLowerCase(Locale.ROOT) : "";
  }
}
