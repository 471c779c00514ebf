package hudiflight.jdbc;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import java.sql.SQLException;

/**
 * A JDBC object that answers some calls itself, and forwards the rest to one of Arrow's driver.
 *
 * <p>It is a dynamic proxy, because the interfaces have hundreds of methods.
 */
abstract class Wrapper<T> implements InvocationHandler {
  private static final Object[] NO_ARGUMENTS = {};

  final T arrow;
  /** What the program gets. */
  final T proxy;

  Wrapper(Class<? extends T> type, T arrow) {
    ClassLoader loader = Wrapper.class.getClassLoader();
    this.arrow = arrow;
    this.proxy = type.cast(Proxy.newProxyInstance(loader, new Class<?>[] {type}, this));
  }

  /** Answers a call of the JDBC interface. The result of a void method is ignored. */
  abstract Object call(Method method, Object[] arguments) throws SQLException;

  @Override
  public final Object invoke(Object self, Method method, Object[] arguments) throws SQLException {
    switch (method.getName()) {
      case "equals":
        return self == arguments[0];
      case "hashCode":
      case "toString":
        return forward(method, arguments);
      case "unwrap":
        return ((Class<?>) arguments[0]).isInstance(self) ? self : forward(method, arguments);
      default:
        try {
          return call(method, arguments == null ? NO_ARGUMENTS : arguments);
        } catch (SQLException | RuntimeException error) {
          throw Errors.translate(error);
        }
    }
  }

  final Object forward(Method method, Object[] arguments) throws SQLException {
    try {
      return method.invoke(arrow, arguments);
    } catch (InvocationTargetException thrown) {
      if (thrown.getCause() instanceof Error) {
        throw (Error) thrown.getCause();
      }
      throw Errors.translate(thrown.getCause());
    } catch (IllegalAccessException impossible) {
      throw new AssertionError(impossible);
    }
  }
}
